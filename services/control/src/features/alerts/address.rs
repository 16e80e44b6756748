//! Where control may send an alert. Whoever writes a rule must not reach what only control can.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Debug, PartialEq, Eq)]
enum Class {
    Public,
    Private,
    /// Link-local, a cloud's metadata service, or no single host.
    Never,
}

fn class_v4(address: Ipv4Addr) -> Class {
    match address.octets() {
        [0, ..] | [169, 254, ..] | [224..=255, ..] | [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, _] => {
            Class::Never
        }
        [10 | 127, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [198, 18..=19, ..] => {
            Class::Private
        }
        _ => Class::Public,
    }
}

fn class_v6(address: Ipv6Addr) -> Class {
    let inner = |high: u16, low: u16| class_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)));
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Class::Private,
        // An IPv4 address that is mapped, or behind NAT64 or 6to4.
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            inner(high, low)
        }
        [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => Class::Never,
        [0x2000..=0x3fff, ..] => Class::Public,
        [0xfc00..=0xfdff, ..] => Class::Private,
        _ => Class::Never,
    }
}

/// The address is not named, since a secret may have led to it.
pub fn check(address: IpAddr, allow_private: bool) -> Result<(), String> {
    let class = match address {
        IpAddr::V4(address) => class_v4(address),
        IpAddr::V6(address) => class_v6(address),
    };
    match class {
        Class::Never => Err("its address is link-local or reserved, and no alert is sent there".into()),
        Class::Private if !allow_private => {
            Err("its address is private; control's setting alerts.allow_private allows that".into())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_local_targets_are_always_refused_and_private_ones_unless_allowed() {
        for (addresses, expected) in [
            ("1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::101:101", [true, true]),
            (
                "127.0.0.1 10.1.2.3 172.31.0.1 192.168.0.1 100.64.0.1 ::1 fd12::1 ::ffff:127.0.0.1 2002:a00:1::",
                [false, true],
            ),
            (
                "169.254.169.254 fe80::1 ::ffff:169.254.0.1 64:ff9b::a9fe:a9fe fd00:ec2::254 100.100.100.200",
                [false, false],
            ),
            ("0.0.0.0 :: 224.0.0.1 255.255.255.255 ff02::1 ::10.0.0.1", [false, false]),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(
                    [false, true].map(|allowed| check(address.parse().unwrap(), allowed).is_ok()),
                    expected,
                    "{address}"
                );
            }
        }
    }
}
