# Installs the tools of the tests that $chosen lists, one on each line, or of all if it is empty. Sourced, not run.

# Whether a test is to run whose name starts with one of these. A name starts with the test's module.
runs() {
  local IFS='|'
  [[ -z $chosen ]] || grep -qE "^($*)" <<<"$chosen"
}

if runs deploy:: kubectl:: kubernetes:: rest:: server:: trust:: web_apps:: workflows::sites::; then
  need curl curl
fi
if runs deploy:: kubernetes:: server::; then
  need nginx nginx-light
  compgen -G '/etc/nginx/modules-enabled/*stream*' >/dev/null || install libnginx-mod-stream
fi
if runs backup:: connections:: databases:: exact_runs:: protocols:: released::data:: retention:: roles:: secrets:: server:: ssh:: trust:: workflows::; then
  need pg_dump postgresql-client
fi
if runs every_invariant campaign:: connections:: kubectl:: kubernetes:: offline:: ssh:: tunnels:: workflows::; then
  need bwrap bubblewrap
  need ip iproute2
  need nft nftables
fi
if runs every_invariant campaign:: offline:: server::; then
  need faketime faketime
fi
if runs server::; then
  need pebble pebble
fi
if runs databases::; then
  need pgbouncer pgbouncer
  need openssl openssl
fi
if runs every_invariant campaign:: custom_resources:: kubectl:: kubernetes:: mirror::; then
  need_tool conda kubernetes-server,kubernetes-client kube-apiserver kube-controller-manager kubectl
  need_tool conda etcd etcd
fi
if runs kubectl::; then
  need_tool conda kubernetes-helm helm
  need python3 python3
fi
if runs kubectl::fleet; then
  need_python kubernetes==37.0.3
fi
if runs every_invariant campaign:: modules:: state_moves:: states:: tofu:: opentofu_; then
  need_tool conda opentofu,terraform-provider-local tofu
  need git git
fi
if runs released::interfaces::; then
  need_tool conda buf buf
fi
if runs telemetry::; then
  need_tool debian prometheus promtool
fi
if runs workflows::sites::; then
  need_tool conda seaweedfs weed
fi
if runs connections:: kubectl:: ssh:: workflows::; then
  need socat socat
  need ssh openssh-client
fi
if runs connections::; then
  need_tool conda openssh sshd
fi
if runs ssh::; then
  for program in asciinema git rsync tmux vim; do
    need $program $program
  done
  need top procps
  need script bsdutils
  need ansible-playbook ansible-core
fi
if runs protocols::; then
  need git git
  need dig bind9-dnsutils
  need dnsmasq dnsmasq-base
  need_tool conda grpcurl grpcurl
fi
if runs models::clients::; then
  need_python -r e2e/openai/requirements.txt
fi
if runs console:: exact_runs:: history:: kubectl::console models::budgets:: people:: ssh:: workflows::console::; then
  need chromium chromium
  need chromedriver chromium-driver
fi
if runs connections:: nodes:: people:: python_worker:: rest::; then
  # The identity provider uses what a later authlib has dropped.
  need_python websockets==17.4 schemathesis==4.32.5 oidc-provider-mock==0.3.4 authlib==1.6.12
fi
