# Test hosts: Debian under a live systemd, each in namespaces of its own, on a network with a DNS server and a CA and no way
# out. Sourced by a script that has network and mount namespaces to itself, and has set $work and $debian.

world=192.0.2.1

# Every name is at this address.
make_world() {
  ip link set lo up
  ip link add world type bridge
  ip address add $world/24 dev world
  ip link set world up
  mount -t tmpfs none /run
  echo "nameserver $world" >"$work/resolv.conf"
  touch "$(realpath -m /etc/resolv.conf)" 2>/dev/null || command install -D /dev/null "$(realpath -m /etc/resolv.conf)"
  mount --bind "$work/resolv.conf" /etc/resolv.conf
  pebble-challtestsrv -defaultIPv4 "$1" -defaultIPv6= -http01= -https01= -tlsalpn01= -dns01 $world:53 >"$work/dns.log" 2>&1 &
}

# Its certificates last this many seconds. The hosts trust its listener, and $work/root.pem gets the root that it issues under.
start_ca() {
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=listener -keyout "$work/ca.key" -out "$work/listener-ca.crt" 2>/dev/null
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=pebble -keyout "$work/pebble.key" -out "$work/pebble.pem" \
    -CA "$work/listener-ca.crt" -CAkey "$work/ca.key" -addext "subjectAltName=IP:$world" -addext basicConstraints=CA:FALSE 2>/dev/null
  jq -n --arg work "$work" --arg at $world --argjson life "$1" '{pebble: {listenAddress: "\($at):14000", tlsPort: 443,
    managementListenAddress: "\($at):15000", certificate: "\($work)/pebble.pem", privateKey: "\($work)/pebble.key",
    certificateValidityPeriod: $life}}' >"$work/pebble.json"
  PEBBLE_VA_NOSLEEP=1 pebble -config "$work/pebble.json" -dnsserver $world:53 >"$work/pebble.log" 2>&1 &
  eventually curl -fs --cacert "$work/listener-ca.crt" -o "$work/root.pem" https://$world:15000/roots/0
}

cgroups_of() {
  awk -v own="outrigger-e2e-$$-$1" '$3 == "cgroup2" || $4 ~ /name=systemd/ { print $2 "/" own }' /proc/mounts
}

# boot NAME ADDRESS
boot() {
  local name=$1 root=$work/$1
  cp -a "$debian" "$root"
  echo "$name" >"$root/etc/hostname"
  cp --remove-destination "$work/resolv.conf" "$root/etc/resolv.conf"
  cp "$work/listener-ca.crt" "$root/usr/local/share/ca-certificates/"
  ip netns add "$name"
  ip link add "$name" master world up type veth peer name eth0 netns "$name"
  ip -n "$name" address add "$2/24" dev eth0
  ip -n "$name" link set eth0 up
  ip -n "$name" link set lo up
  power_on "$name"
  on "$name" update-ca-certificates &>/dev/null
}

power_on() {
  local name=$1 root=$work/$1 group
  (
    for group in $(cgroups_of "$name"); do
      mkdir "$group" && echo $BASHPID >"$group/cgroup.procs"
    done
    exec systemd-nspawn --quiet --boot --directory "$root" --register=no --keep-unit --console=pipe --resolv-conf=off \
      --network-namespace-path "/run/netns/$name" </dev/null >"$work/$name.log" 2>&1
  ) &
  echo $! >"$work/$name.pid"
  is_up() { on "$name" systemctl is-system-running --quiet 2>/dev/null; }
  eventually is_up
}

reboot_host() {
  kill "$(cat "$work/$1.pid")"
  wait "$(cat "$work/$1.pid")" || true
  find $(cgroups_of "$1") -depth -type d -delete
  power_on "$1"
}

# on NAME COMMAND...
on() {
  local init
  init=$(pgrep --exact --parent "$(cat "$work/$1.pid")" systemd) || return
  nsenter --all --root --wd --target "$init" env -i HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin "${@:2}"
}

# Ends all that was started.
end_world() {
  local file
  kill $(jobs -p) 2>/dev/null || true
  wait
  for file in "$work"/*.pid; do
    find $(cgroups_of "$(basename "$file" .pid)") -depth -type d -delete 2>/dev/null || true
  done
}
