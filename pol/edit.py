from pathlib import Path
def between(text, start, end=None):
    i = text.index(start)
    return text[i:] if end is None else text[i:text.index(end, i)]
def sub(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        if old not in text: print("MISSING", repr(old[:150]))
        text = text.replace(old, new)
    return text
def old(path):
    return Path("/tmp/before", path).read_text() if Path("/tmp/before", path).exists() and False else __import__("subprocess").check_output(["git", "show", f"dcb2be4:{path}"], text=True)
