//! The ports on a sandbox's loopback that lead out: the proxy's, and one for each host that the
//! tool lists by name, for programs that ignore `$HTTPS_PROXY`.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use toolbus_sandbox_runner::protocol::PortForward;
use toolbus_schemas::network::{Host, HostRule};

const PROXY_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 77, 0, 1), 3128);
/// The ports that are forwarded for a rule that names none.
const DEFAULT_PORTS: [u16; 2] = [80, 443];

/// Returns each port forward with the host that it leads to. The proxy's own port has no host.
pub(super) fn for_rules(rules: &[HostRule]) -> Vec<(PortForward, Option<Host>)> {
    let mut forwards = Vec::from_iter(rules.first().map(|_| {
        (
            PortForward {
                address: PROXY_ADDRESS,
                name: None,
            },
            None,
        )
    }));
    for HostRule { host, port } in rules.iter().filter(|rule| !rule.host.is_pattern()) {
        let number = rules.iter().take_while(|rule| rule.host != *host).count() as u8;
        let (address, name) = match host.address() {
            Some(IpAddr::V4(address)) if address.is_loopback() && address.octets()[1] != 77 => {
                (address, None)
            }
            Some(_) => continue,
            None if host.as_str() == "localhost" => (Ipv4Addr::LOCALHOST, None),
            None => (
                Ipv4Addr::new(127, 77, 1, number + 1),
                Some(host.as_str().to_owned()),
            ),
        };
        for port in port
            .as_ref()
            .map_or(&DEFAULT_PORTS[..], std::slice::from_ref)
        {
            let forward = PortForward {
                address: SocketAddrV4::new(address, *port),
                name: name.clone(),
            };
            if forwards
                .iter()
                .all(|(other, _)| other.address != forward.address)
            {
                forwards.push((forward, Some(host.clone())));
            }
        }
    }
    forwards
}

pub(super) fn proxy_variables() -> impl Iterator<Item = (String, String)> {
    let proxies = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]
        .map(|name| (name, format!("http://{PROXY_ADDRESS}")));
    proxies
        .into_iter()
        .chain([("NODE_USE_ENV_PROXY", "1".to_owned())])
        .map(|(name, value)| (name.to_owned(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_address_and_no_port_opens_twice() {
        let rules = "a.example a.example:443 *.example 1.1.1.1 localhost:81 127.0.0.1:81 \
                     127.77.0.1:3128 b.example:22";
        let rules: Vec<HostRule> = rules.split(' ').map(|rule| rule.parse().unwrap()).collect();
        let sockets: Vec<_> = for_rules(&rules)
            .iter()
            .map(|(forward, _)| forward.address.to_string())
            .collect();
        assert_eq!(
            sockets,
            [
                "127.77.0.1:3128",
                "127.77.1.1:80",
                "127.77.1.1:443",
                "127.0.0.1:81",
                "127.77.1.8:22"
            ]
        );
        assert!(for_rules(&[]).is_empty());
    }
}
