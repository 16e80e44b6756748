# outrigger watch objects -l team=web
apiVersion: outrigger.dev/v1
kind: Object
metadata: {name: flag-a, cluster: berlin, labels: {team: web}}
spec: {enabled: true}
---
apiVersion: outrigger.dev/v1
kind: Object
metadata: {name: flag-a, cluster: paris, labels: {team: web}}
spec: {enabled: false}
