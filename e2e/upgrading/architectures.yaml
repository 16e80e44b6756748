# Each notes in a ledger when it makes its resource, which it would do again if its state were lost.
- apiVersion: outrigger.dev/v1
  kind: Architecture
  metadata: {name: embedded}
  spec:
    source:
      inline: |
        variable "greeting" {}
        resource "command" "once" { apply = "echo made >>@WORK@/embedded.ledger" }
        resource "file" "motd" {
          path    = "@WORK@/motd"
          content = var.greeting
        }
        output "greeting" { value = var.greeting }
    bindings: {greeting: "@GREETING@"}
    placement: {machine: a}
- apiVersion: outrigger.dev/v1
  kind: Architecture
  metadata: {name: tofu}
  spec:
    engine: tofu
    source:
      inline: |
        variable "greeting" {}
        resource "terraform_data" "once" {
          input = var.greeting
          provisioner "local-exec" { command = "echo made >>@WORK@/tofu.ledger" }
        }
        output "greeting" { value = terraform_data.once.output }
    bindings: {greeting: "@GREETING@"}
    placement: {machine: b}
