apiVersion: outrigger.dev/v1
kind: Architecture
metadata: {name: motd, cluster: local}
spec:
  source:
    inline: |
      variable "greeting" {}
      resource "file" "motd" {
        path    = "motd" # in the architecture's own folder, unless it starts with a slash
        content = "${var.greeting}\n"
      }
      output "path" { value = file.motd.path }
  bindings: {greeting: hello}
  deletionPolicy: Destroy
