cd /tmp/w/logs/pol
[ -n "$1" ] && PYTHONPATH=/tmp/before/framework:/tmp/before/plugins:/tmp/before/tests python cmp.py big old.json
PYTHONPATH=$PYTHONPATH:/tmp/before/tests python cmp.py big new.json
python -c "
import json
o,n=(json.load(open(f+'.json')) for f in('old','new'))
for k in o: print(f'{k:18}',*[f'{a:7.1f}>{b:7.1f} {b/a:4.2f} |' for a,b in zip(o[k],n[k])])"
