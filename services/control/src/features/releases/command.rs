//! The line that a user pastes on a new machine.
//!
//! `echo` is the shell's own, so the join token is in no process list. The download is not trusted, and needs no CA: the
//! line carries the program's digest. The program goes where it will stay, since /tmp often forbids running one.

use outrigger_proto::v1::Program;

pub const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

/// Flags that a user adds at its end reach `outrigger-agent enrol`.
pub fn line(programs: &[Program], web: &str, join_token: &str) -> String {
    let cases: String = programs.iter().map(|program| format!("{}) d={};; ", program.arch, program.digest)).collect();
    let web = web.replace(['\'', '"', '$', '`', '\\'], "");
    let script = [
        r#"fail() { echo "error: $*" >&2; exit 1; }"#,
        &format!(r#"case $(uname -m) in {cases}*) fail the server has no agent for $(uname -m);; esac"#),
        &format!(r#"u="{web}/agent/$d""#),
        "mkdir -p /usr/local/bin",
        "f=$(mktemp /usr/local/bin/outrigger-agent.XXXXXX)",
        r#"trap "rm -f $f" EXIT"#,
        "trap exit HUP INT TERM",
        r#"if command -v curl >/dev/null; then curl -fgsSk "$u"; else wget -qO- --no-check-certificate "$u"; fi >$f || fail cannot fetch "$u""#,
        r#"[ "$(sha256sum <$f)" = "$d  -" ] || fail the download does not have the digest $d"#,
        "chmod 755 $f",
        r#"$f enrol "$@""#,
    ];
    format!(r#"echo {join_token} | $([ "$(id -u)" = 0 ] || echo sudo -E) sh -ec '{}' sh"#, script.join("; "))
}
