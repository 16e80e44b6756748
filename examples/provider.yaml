# Serve something for it first: python3 -m http.server --bind 127.0.0.1 8000
apiVersion: outrigger.dev/v1
kind: Provider
metadata: {name: files}
spec:
  url: http://127.0.0.1:8000
  placement: {machine: local}
