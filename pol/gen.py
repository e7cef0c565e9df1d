import json, sys, warnings, dataclasses, pathlib
import numpy as np, pandas as pd, votesack
from pools import *
from traffic import *
warnings.simplefilter("ignore")
out=pathlib.Path(sys.argv[1]); n=int(sys.argv[2]); big=n>100
(out/"ensembles-format-3").mkdir(parents=True,exist_ok=True)
S=(0.9,1.2,1.4,2.0); C=[1,2,3,9]
r=lambda t: t.round(2)
conf=lambda k,s=0: sure_votes(k,S,seed=s).round(1)
prob=lambda k,s=0: sure_votes(k,S,seed=s,detail="probabilities").round(3)
def holes(t): return with_holes(t,0)
def topk(t):
    for m in names_in(t): t.loc[t[m+"_p_0"].isna()&(not big),m+"_p_1"]=np.nan
    return t
def tr(k,s=0,**o):
    t=traffic(k,s,**o)
    for m in NAMES:
        if m+"_confidence" in t: t[m+"_confidence"]=t[m+"_confidence"].round()
    return t
def gaps(t):
    t=with_gaps(t).drop(columns=["id","embedding","size"]+[c for c in t if c.endswith("_score")])
    for m in NAMES: t[m]=[v and "text" if isinstance(v,str) else v for v in t[m]]
    return t if big else t.drop(columns="prompt")
tables={"confidences":holes(conf(n,1)),"probabilities":topk(holes(prob(n,1))),"open":holes(as_open(conf(n,1))),
 "topics":gaps(tr(n,1,kind="closed",confidences=True)),"texts":gaps(tr(n,1,confidences=True))}
E={
 "vote":("confidences",lambda:chosen(conf(600),evidence="labels")),
 "soft":("confidences",lambda:chosen(conf(600))),
 "soft-open":("open",lambda:chosen(as_open(conf(600)))),
 "average":("probabilities",lambda:chosen(prob(600),objective="average")),
 "cascade":("confidences",lambda:chosen(conf(6000),costs=C,mean_budget=5)),
 "informed-vote":("topics",lambda:routed(tr(1500,kind="closed",confidences=True),inputs=["topic"])),
 "informed-cascade":("topics",lambda:routed(tr(1500,kind="closed",confidences=True),inputs=["topic"],mean_budget=1.5)),
 "router-by-price":("texts",lambda:routed(tr(1500),(1,1.2,1.4),inputs=["topic"],mean_budget=1.15)),
 "router-graph":("texts",lambda:routed(tr(1500,confidences=True),inputs=["topic"],mean_budget=1.5)),
 "promise":("confidences",lambda:chosen(conf(1500),promise=0.97)),
 "quorum":("confidences",lambda:chosen(conf(600),quorum=3,labels=["0","1","2"])),
 "budget":("probabilities",lambda:chosen(prob(600),6,costs=C)),
}
if big:
  tables["many"]=holes(sure_votes(n,(1.,)*15,10,seed=1).round(2)); m=lambda **o: votesack.score({"name":[f"m{i}" for i in range(15)]},[f"m{i}" for i in range(15)],votes=sure_votes(1500,(1.,)*15,10).round(2),**o)
  E|={"vote-open":("open",lambda:chosen(as_open(conf(600)),evidence="labels")),
  "plurality":("confidences",lambda:chosen(conf(600),objective="measured")),
  "many-soft":("many",lambda:m()),"many-vote":("many",lambda:m(evidence="labels")),"many-plurality":("many",lambda:m(objective="measured")),
  "soft-gains":("probabilities",lambda:chosen(prob(600),metric="f1_macro")),
  "cascade-open":("open",lambda:chosen(as_open(conf(3000)),costs=C,mean_budget=5)),
  "cascade-gains":("probabilities",lambda:chosen(prob(3000),costs=C,mean_budget=5,metric="balanced_accuracy")),
  "cascade-labels":("confidences",lambda:chosen(conf(3000),costs=C,mean_budget=8,evidence="labels")),
  "cascade-promise":("confidences",lambda:chosen(conf(3000),costs=C,mean_budget=5,promise=.96)),
  "router-plain":("texts",lambda:routed(tr(600,skills=(0,.3,1)))),
  "router-text":("texts",lambda:routed(tr(1500,kind="grades"),inputs=["prompt"])),
  "router-noinput":("texts",lambda:routed(tr(1500,confidences=True,lift=0),mean_budget=1.5)),}
def plain(t): return {c:[None if v is None or v!=v else v for v in t[c].tolist()] for c in t if c!="truth"}
tables={k:plain(t) for k,t in tables.items()}
rec={}
for name,(table,make) in E.items():
    e=make().ensemble; p=out/"ensembles-format-3"/f"{name}.json"; e.save(p); e=votesack.load(p)
    g=getattr(e.rule,"graph",None)
    print(name,e.format_version,e.rule.kind,len(e.members),p.stat().st_size,g and (max(len(s.branches) for s in g.states),bool(g.routing)),getattr(e.rule,"price",None),e.budget,e.promise and e.promise.threshold,flush=True)
    rec[name]={"votes":table,"summary_title":e._service.summary_title if e.inputs else None,"decisions":[list(dataclasses.astuple(d)) for d in e.predict(tables[table],trace=True)]}
lines=lambda d:"{\n"+",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k,v in d.items())+"\n}"
(out/"decisions-format-3.json").write_text('{\n"votes": '+lines(tables)+',\n"ensembles": '+lines(rec)+"\n}\n")
