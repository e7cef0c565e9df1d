"""How the servers that speak OpenAI's chat completions differ, as data. The manual has the sources.

Nothing here names a host. A server is known by what it says, so it is also understood behind a proxy.
Patterns are searched for in any letter case, in all the words of an error but those that quote the request.
"""

from collections.abc import Container
from typing import Any, NamedTuple

# What an error means.

Meaning = dict[str, Any]
"""Keywords of a `CallError`, and perhaps `advice` for the terminal."""

WAIT: Meaning = {"kind": "rate limit"}
RETRY: Meaning = {"kind": "unavailable"}
REJECTED: Meaning = {"transient": False, "rejected": True}
_CHECK_THE_CONFIG = "check `base_url`, `model` and `params`"
_WITHOUT_LOGPROBS = "in `params`, lower `top_logprobs`, or set `logprobs = false`"
_STOP: Meaning = {"kind": "misconfigured", "transient": False, "fatal": True, "advice": _CHECK_THE_CONFIG}
_NO_CREDIT = _STOP | {"advice": "check the account's credit"}
_WRONG_KEY = _STOP | {"advice": "check the key, or name a key's variable in `api_key_env`"}
# A firewall may forbid a single prompt, and a complaint may quote one.
_STOP_UNLESS_IT_HAS_ANSWERED = {"fatal": False, "maybe_fatal": True}
TOO_LONG, FILTERED, OUTPUT_LIMIT = "context_length_exceeded", "content_filter", "output_limit"

_CLIENT_ERRORS = range(400, 500)
_REJECTIONS = {*_CLIENT_ERRORS} - {401, 402, 404, 405, 407, 408, 409, 425, 429, 498, 499}


class Sign(NamedTuple):
    """An error with one of these statuses, and with these words if any are given, has this meaning."""

    statuses: Container[int]
    words: str
    meaning: Meaning


SIGNS = [
    # These come first, since they repeat the names of a client's fields and tools. OpenAI refuses log
    # probabilities with a 403.
    Sign(_REJECTIONS, r"invalid.(schema|function.parameters|json.schema)", REJECTED),
    Sign(_REJECTIONS, "logprobs", REJECTED | {"maybe_fatal": True, "advice": _WITHOUT_LOGPROBS}),
    Sign(
        _REJECTIONS,
        r"(unsupported|unknown|unrecognized).(parameter|value|request|name)|extra_forbidden|is.unsupported",
        REJECTED | {"maybe_fatal": True, "advice": _CHECK_THE_CONFIG},
    ),
    # OpenRouter reserves credit for the calls that are under way.
    Sign([402], r"in.flight|retry.after", WAIT),
    # Its credit may be too little for just one client's limit, which must not take the member from others.
    Sign([402], r"fewer.max_tokens", _NO_CREDIT | {"kind": "rejected", "rejected": True}),
    Sign([402], "", _NO_CREDIT),
    # OpenAI and Gemini say so with a 429, and Anthropic and Groq with a 400. Gemini's plain rate limit has
    # OpenAI's sentence on quota and billing, so that tells nothing.
    Sign(
        _CLIENT_ERRORS,
        r"insufficient.(quota|credit|balance|funds)|credit.balance|credits.are.depleted|billing.hard.limit"
        r"|spend(ing)?.(limit|cap)|api.usage.limit|usage_limit_exceeded|blocked_api_access",
        _NO_CREDIT,
    ),
    # OpenAI and Groq: this one request is over the limit for a whole minute, so waiting cannot help.
    Sign([429], r"request.too.large", REJECTED | {"code": TOO_LONG}),
    Sign([413], "", REJECTED | {"code": TOO_LONG}),
    # 498 is Groq's flex tier without capacity.
    Sign([429, 498], "", WAIT),
    Sign([401], "", _WRONG_KEY),
    # OpenAI, where reasoning has used up the limit.
    Sign([400], r"output.limit.was.reached", REJECTED | {"code": OUTPUT_LIMIT, "maybe_billed": True}),
    # llama.cpp has given this one a 500.
    Sign(
        {*_REJECTIONS, 500},
        r"context.(length|size|window|limit)|(prompt|input|request|message)s?.(is.|are.)?too.(long|large)"
        r"|too.many.(input.)?tokens|token.count.{0,20}exceeds",
        REJECTED | {"code": TOO_LONG},
    ),
    # Gemini's wrong key and Mistral's unknown model are a 400.
    Sign(
        _REJECTIONS,
        r"api.key.(is.)?(not.valid|invalid)|(invalid|incorrect|valid).api.key",
        _WRONG_KEY | _STOP_UNLESS_IT_HAS_ANSWERED,
    ),
    Sign(
        _REJECTIONS,
        r"(invalid|unknown).model|model.{0,80}(not.found|not.exist)",
        _STOP | _STOP_UNLESS_IT_HAS_ANSWERED,
    ),
    # Azure charges for a prompt that its filter stops.
    Sign(_REJECTIONS, r"ResponsibleAIPolicy", REJECTED | {"code": FILTERED, "maybe_billed": True}),
    Sign(
        {*_REJECTIONS, 200},
        r"content.(filter|policy|management|exists.risk)|usage.polic|data.inspection.failed|moderation.blocked"
        r"|(was|been) flagged|safety.(reasons|system|filter)|request.blocked:",
        REJECTED | {"code": FILTERED},
    ),
    Sign([403], "", _WRONG_KEY | _STOP_UNLESS_IT_HAS_ANSWERED),
    # OpenRouter, where no server of the model takes tools, say.
    Sign([404], r"no.endpoints.found.that|image_not_found", REJECTED),
    Sign([*range(201, 400), 404, 405, 407], "", _STOP),
    # llama.cpp, for messages that the model's chat template or the server's flags do not allow.
    Sign([500], r"jinja|(image|audio).input.is.not.supported|logprobs.is.not.supported", REJECTED),
    # Groq, where the model wrote a broken call or broken JSON.
    Sign(_REJECTIONS, "tool_use_failed|json_validate_failed", REJECTED | {"maybe_billed": True}),
    Sign(_REJECTIONS, "", REJECTED),
    # A proxy that gave up on the model behind it does not stop that model. 200 is an error inside a reply.
    Sign([200, 408, 502, 504, 524], "", RETRY | {"maybe_billed": True}),
]
"""The first that fits counts. Any other error is retried."""

QUOTING = ("input", "flagged_input", "failed_generation", "ctx")
QUOTATION = r"""(['"](?:message|code|type|status)['"]: ?['"])|(?<!\w)(['"`]).{0,200}?\2(?!\w)"""
"""These parts of an error, and text in quotes, may hold any of a user's words. The group spares an inner
error that a proxy passes on as text.
"""
STATUS_FIELDS = ("code", "status_code", "raw_status_code", "status")
STATUS_OF_KIND = {
    "invalid_request_error": 400,
    "insufficient_quota": 402,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
}
"""An error inside a 200 has its real status in one of those fields, or else a `code` or `type` like these."""
RETRY_DELAY = r'"retryDelay":\s*"([\d.]+s)'
STATED_WAIT = r"(?:retry|try again).(?:in|after).((?:[\d.]+ ?(?:ms|h|m|s))+)"
"""The wait in an error's text, where no header has it: in Gemini's field, or else in a sentence."""

# What a request may have to do without.

UNKNOWN_FIELD = (
    r"(unsupported|unknown|unrecognized|unexpected).(parameter|request|name|field|keyword)|extra.(inputs|forbidden)"
    r"|is.(unsupported|deprecated)|only.the.default|not.allowed.to.request"
    r"|(is|are).not.(supported|enabled)(?!.(with|when|together|if).(?!this.model))"
)
"""A complaint about a field whatever its value, and whatever stands beside it."""
LIMITS = ("max_tokens", "max_completion_tokens")
"""OpenAI's reasoning models know only the second, Mistral only the first, and Ollama ignores the second."""
LIMIT_TOO_HIGH = r"too.large|cannot.be.greater|maximum.allowed|less.than.or.equal|at.most"
OTHER_NAMES = {LIMITS[0]: LIMITS[1], LIMITS[1]: LIMITS[0], "seed": "random_seed"}
NEEDED = ("model", "messages", "tools", "tool_choice", "functions", "function_call", "response_format")
"""Without one of these, the reply would be to another request, unless it has the value below."""
DEFAULTS = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
RANGES = {"temperature": (0, 2), "top_p": (0, 1), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2)}
"""OpenAI's. A value beyond them that a member rejects is the application's mistake, which it should hear."""
DEPENDENTS = {"logprobs": ["top_logprobs"], "stream": ["stream_options"], "store": ["metadata"]}
FEW_LOGPROBS = 5
"""What Azure and others have given at most."""
NO_TOOLS_WHILE_REASONING = r"set.reasoning_effort.to..none"

# What a conversation may have to do without.

MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "function_call")
CALL_FIELDS = ("id", "type", "function", "custom")
"""What every server takes. Thinking comes in other fields, with signatures that other models reject."""
BAD_CALL_ID = r"tool.?call.?id|tool_calls\S*\.id|tool_use\.id"
PORTABLE_ID = "[A-Za-z0-9]{9}"
"""Mistral takes no others, OpenAI has taken 40 characters at most, and Anthropic takes no dots or colons."""
USER_AFTER_TOOL = r"role..user..after.role..tool"
NO_SYSTEM_ROLE = r"system.role.(is.)?not.supported|not.support..system|developer.instruction.is.not.enabled"
NO_SIGNATURE = r"missing.(a.)?thought.signature"
STAND_IN_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
"""What Gemini's docs give for a call that another model made."""

# Replies and bills.

FILTERED_ENDING = "content_filter|refusal|safety|prohibited|sensitive|blocklist|spii|guardrail|recitation"
BROKEN_ENDINGS = ("error", "abort", "insufficient_system_resource")
ENDINGS = {
    **{ending: ending for ending in ("stop", "length", "tool_calls", "function_call")},
    **dict.fromkeys(["eos", "end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["model_length", "max_tokens"], "length"),
    "tool_use": "tool_calls",
}
"""In OpenAI's words, which are all that typed clients accept."""
NO_ID = (None, "", "null")
"""Gemini's and Mistral's for a call without one."""

TIERS = {"flex": 0.5, "priority": 2.0}
"""Factors on the usual prices, at OpenAI, Azure and Gemini."""
TIER_NAMES = {"fast": "priority"}
ONE_PRICE_FOR_ALL_TIERS = "x_groq"
"""A field of Groq's replies."""
CACHE_WRITE, LONG_CACHE_WRITE = 1.25, 2.0
"""Factors on the price of input, at OpenAI and Anthropic. The second is for Anthropic's cache of an hour."""
