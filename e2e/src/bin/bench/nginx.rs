//! The gateway's peer, and the origins of both.

use std::{fs, process::Command};

use outrigger_e2e::{Process, Stack};

const PROXY: &str = "proxy_http_version 1.1; proxy_set_header Connection ''; proxy_ssl_protocols TLSv1.3;
    proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;
    proxy_request_buffering off; client_max_body_size 0; client_body_buffer_size 256k;";

/// One nginx with one worker.
fn command(stack: &Stack, name: &str, http: &str) -> anyhow::Result<Command> {
    let dir = stack.scratch(name);
    fs::create_dir(&dir)?;
    let user = if nix::unistd::geteuid().is_root() { "user root;" } else { "" };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {dir}/{kind};"))
        .concat();
    let config = format!(
        "{user} daemon off; worker_processes 1; pid {dir}/pid; events {{ worker_connections 1024; }}
         http {{ access_log off; keepalive_requests 10000000; {temporary} {http} }}"
    );
    let config = stack.write(&format!("{name}.conf"), config);
    let mut nginx = Command::new("nginx");
    nginx.args(["-e", "stderr", "-c", &config]);
    Ok(nginx)
}

/// Serves the stack's scratch files.
pub fn origin(stack: &Stack, address: &str, sendfile: &str) -> anyhow::Result<Command> {
    let server = format!("server {{ listen {address}; root {}; }}", stack.scratch(""));
    command(stack, &format!("origin-{address}"), &format!("sendfile {sendfile}; open_file_cache max=10; {server}"))
}

/// Each route takes the paths that start with its name to its port.
fn proxy(listen: &str, routes: &[(&str, u16)], scheme: &str) -> String {
    let upstream = |(name, port): &(&str, u16)| {
        format!("upstream {name} {{ server 127.0.0.1:{port}; keepalive 128; keepalive_requests 10000000; }}")
    };
    let location = |(name, _): &(&str, u16)| format!("location /{name} {{ proxy_pass {scheme}://{name}; {PROXY} }}");
    let (upstreams, locations): (String, String) = routes.iter().map(|it| (upstream(it), location(it))).unzip();
    format!("{upstreams} server {{ listen 127.0.0.1:{listen}; {locations} }}")
}

/// Two proxies with TLS 1.3 between them. The outer one reaches the inner one by way of the port `between`.
pub fn pair(stack: &Stack, [outer, between, inner]: [u16; 3], routes: &[(&str, u16)]) -> anyhow::Result<[Process; 2]> {
    let pem = stack.path("node-edge/tls.pem").display().to_string();
    let tls = format!(
        "ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256; ssl_certificate {pem}; ssl_certificate_key {pem};"
    );
    let onward: Vec<_> = routes.iter().map(|(name, _)| (*name, between)).collect();
    Ok([
        command(stack, "inner", &(tls + &proxy(&format!("{inner} ssl"), routes, "http")))?,
        command(stack, "outer", &proxy(&outer.to_string(), &onward, "https"))?,
    ]
    .map(|mut nginx| Process::start(&mut nginx)))
}
