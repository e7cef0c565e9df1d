import json, sys, warnings, dataclasses, pathlib, time, pickle
import votesack, pandas as pd, numpy as np
from pools import answer_in
warnings.simplefilter("ignore")
d=pathlib.Path(sys.argv[1]); R=json.loads((d/"decisions-format-3.json").read_text()); timing=len(sys.argv)>2
def bad(ds,rec): return [i for i,(x,y) in enumerate(zip(map(dataclasses.astuple,ds),rec,strict=True)) if [x[0],*x[2:]]!=[y[0],*y[2:]] or (x[1] is None)!=(y[1] is None) or abs((x[1] or 0)-(y[1] or 0))>1e-7]
def best(f,n=5):
    r=[]
    for _ in range(n):
        t=time.process_time(); f(); r.append(time.process_time()-t)
    return min(r)
out={}
for name,r in R["ensembles"].items():
    e=votesack.load(d/"ensembles-format-3"/f"{name}.json"); v=R["votes"][r["votes"]]
    rows=[dict(zip(v,c)) for c in zip(*v.values())]; A=[{m:answer_in(row,m) for m in e.members} for row in rows]
    if not timing:
        b=[bad(x,r["decisions"]) for x in (e.predict(v,trace=True),[e.decide(a.get,inputs=row,trace=True) for a,row in zip(A,rows)],e.decide_many(lambda n,w:[A[i][n] for i in w],len(rows),inputs=v if e.inputs else None,trace=True))]
        same=e.predict(v)==[x[0] for x in r["decisions"]]
        if any(b) or not same: print(name,[(len(x),x[:3]) for x in b],same, rows[max(b,key=len)[0]] if any(b) else "")
    else:
        s=getattr(e,"service",None) or e._service
        nb=s.from_table({k:c*20 for k,c in v.items()})[0]
        out[name]=[best(lambda:[e.decide(a.get,inputs=row) for a,row in zip(A[:300],rows)])/300*1e6,best(lambda:s.run(nb(metered=False)))*1e3,best(lambda:s.run(nb(metered=True)))*1e3]
if timing: json.dump(out,open(sys.argv[2],"w"))
