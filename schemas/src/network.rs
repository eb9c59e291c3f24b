//! Which hosts a tool may name, and which addresses may be dialled for it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::excerpt;

#[rustfmt::skip]
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| [
    "0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
    "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15",
    "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3",
    // Azure's own services, at an address that looks public.
    "168.63.129.16/32",
    // Everything outside 2000::/3, and the ranges within it that are for tunnels and documentation.
    "::/3", "4000::/2", "8000::/1", "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20",
].iter().map(|range| range.parse().expect("the ranges are well formed")).collect());

/// A host in canonical form: a name in lower-case ASCII, or an address. In a rule it may also be
/// `*.NAME` or `*`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Host(String);

impl Host {
    /// Parses a host as a URL parser would, so `0x7f.1` is `127.0.0.1`. Wildcards are not accepted.
    pub fn exact(text: &str) -> Option<Self> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Some(Self(address.to_canonical().to_string()));
        }
        let is_label = |label: &str| {
            !label.is_empty()
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        match url::Host::parse(text.strip_suffix('.').unwrap_or(text)).ok()? {
            url::Host::Domain(name) => {
                (name.len() <= 253 && name.split('.').all(is_label)).then_some(Self(name))
            }
            url::Host::Ipv4(address) => Some(Self(address.to_string())),
            url::Host::Ipv6(address) => Some(Self(address.to_canonical().to_string())),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    pub fn is_pattern(&self) -> bool {
        self.0.starts_with('*')
    }

    /// Whether this host matches every host that `inner` matches. `*.NAME` does not match NAME
    /// itself.
    fn covers(&self, inner: &Self) -> bool {
        match self.0.strip_prefix('*') {
            Some("") => true,
            Some(suffix) => inner.0.ends_with(suffix) && inner.address().is_none(),
            None => self == inner,
        }
    }
}

impl TryFrom<String> for Host {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = match text.strip_prefix("*.") {
            _ if text == "*" => Some(Self(text.clone())),
            Some(name) => Self::exact(name)
                .filter(|name| name.address().is_none())
                .map(|name| Self(format!("*.{}", name.0))),
            None => Self::exact(&text),
        };
        parsed.ok_or_else(|| {
            format!(
                "{:?} is not a host: write a name, an address or `*.NAME`, \
                 without a scheme or a path",
                excerpt(&text, 80)
            )
        })
    }
}

/// A host that may be reached.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostRule {
    pub host: Host,
    /// Any port when absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

impl HostRule {
    /// Returns the destination of a request to a proxy, or `None` unless it is a CONNECT tunnel or
    /// an `http://` URL.
    pub fn of_proxied(uri: &http::Uri, is_tunnel: bool) -> Option<Self> {
        let host = uri
            .host()
            .filter(|_| is_tunnel || uri.scheme_str() == Some("http"))?;
        // `Uri` treats a non-numeric port as absent and accepts a leading `+`, so the port is
        // parsed here.
        let port = match uri
            .authority()?
            .as_str()
            .rsplit('@')
            .next()?
            .strip_prefix(host)?
        {
            "" | ":" if is_tunnel => 443,
            "" | ":" => 80,
            rest => rest
                .strip_prefix(':')
                .filter(|port| !port.starts_with('+'))?
                .parse()
                .ok()?,
        };
        Some(Self {
            host: Host::exact(host)?,
            port: Some(port),
        })
    }

    pub fn covers(&self, inner: &Self) -> bool {
        self.host.covers(&inner.host) && (self.port.is_none() || self.port == inner.port)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let ports_overlap = self
            .port
            .zip(other.port)
            .is_none_or(|(own, other)| own == other);
        ports_overlap && (self.host.covers(&other.host) || other.host.covers(&self.host))
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.host.as_str(), self.port) {
            (host, Some(port)) if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            (host, Some(port)) => write!(formatter, "{host}:{port}"),
            (host, None) => formatter.write_str(host),
        }
    }
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = split_port(text.trim());
        Ok(Self {
            host: host.to_owned().try_into()?,
            port,
        })
    }
}

/// One entry of `TOOLBUS_ALLOW_PRIVATE`.
#[derive(Clone, Debug, PartialEq)]
pub enum PrivateRule {
    Range(IpNet, Option<u16>),
    /// Allows whatever address the name resolves to.
    Name(HostRule),
}

impl FromStr for PrivateRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (range, port) = split_port(text.trim());
        if let Ok(range) = range.parse() {
            return Ok(Self::Range(range, port));
        }
        let rule: HostRule = text.parse().map_err(
            |_| "expected a name, an address or a range such as 10.0.0.0/8, with an optional port",
        )?;
        Ok(rule.host.address().map_or(Self::Name(rule), |address| {
            Self::Range(address.into(), port)
        }))
    }
}

/// An IPv6 address needs brackets to have a port.
fn split_port(text: &str) -> (&str, Option<u16>) {
    let with_port = text
        .rsplit_once(':')
        .filter(|(host, _)| !host.contains(':') || host.ends_with(']') || host.contains('/'));
    let (host, port) = with_port
        .and_then(|(host, port)| Some((host, Some(port.parse().ok()?))))
        .unwrap_or((text, None));
    (host.trim_start_matches('[').trim_end_matches(']'), port)
}

fn is_public(address: IpAddr) -> bool {
    let address = unwrap_embedded_ipv4(address);
    !NOT_PUBLIC.iter().any(|range| range.contains(&address))
}

/// Whether `address`, which `host` resolved to, may be dialled.
pub fn may_dial(allowed: &[PrivateRule], host: &str, address: SocketAddr) -> bool {
    let named = Host::exact(host).map(|host| HostRule {
        host,
        port: Some(address.port()),
    });
    is_public(address.ip())
        || allowed.iter().any(|rule| match rule {
            PrivateRule::Range(range, port) => {
                range.contains(&unwrap_embedded_ipv4(address.ip()))
                    && port.is_none_or(|port| port == address.port())
            }
            PrivateRule::Name(rule) => named.as_ref().is_some_and(|named| rule.covers(named)),
        })
}

/// Returns the IPv4 address within an IPv4-mapped or NAT64 address. Any other address is returned
/// unchanged.
fn unwrap_embedded_ipv4(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(six) if six.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(six.to_bits() as u32).into()
        }
        address => address,
    }
}

/// Returns the host and port of a URL template. They must be fixed, so that no parameter can send a
/// request to another host.
pub fn origin(template: &str) -> Result<HostRule, &'static str> {
    let fixed = template.split("${").next().unwrap_or_default();
    let is_settled = fixed == template
        || fixed
            .split_once("://")
            .is_some_and(|(_, rest)| rest.contains(['/', '?']));
    let url = Url::parse(fixed).ok().filter(|_| is_settled);
    url.as_ref().and_then(target).ok_or(
        "must begin with http:// or https:// and a host, \
             with no user and no expression before the path",
    )
}

/// Returns the host and port of a URL, or `None` unless it is an HTTP or HTTPS URL without a user
/// or password.
pub fn target(url: &Url) -> Option<HostRule> {
    let is_plain = ["http", "https"].contains(&url.scheme())
        && url.username().is_empty()
        && url.password().is_none();
    Some(HostRule {
        host: Host::exact(url.host_str().filter(|_| is_plain)?)?,
        port: url.port_or_known_default(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rule(text: &str) -> HostRule {
        text.parse().unwrap()
    }

    #[test]
    fn only_the_public_internet_is_public() {
        let private = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 169.254.169.254 168.63.129.16
            172.31.0.1 192.168.0.1 224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1
            ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2001::1 2002:7f00:1::
            fd00:ec2::254 fe80::1 ff02::1";
        let public = "1.1.1.1 100.128.0.1 172.32.0.1 223.255.255.1 ::ffff:8.8.8.8 64:ff9b::808:808
            2606:4700::1";
        for (addresses, expected) in [(private, false), (public, true)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }

    #[test]
    fn a_host_has_one_spelling() {
        for (written, read) in [
            ("API.Example.com.", "api.example.com"),
            ("0x7f.1", "127.0.0.1"),
            ("2130706433:80", "127.0.0.1:80"),
            ("[::ffff:127.0.0.1]:80", "127.0.0.1:80"),
            ("[0::1]:80", "[::1]:80"),
            ("::1", "::1"),
            ("*.Bücher.example", "*.xn--bcher-kva.example"),
        ] {
            assert_eq!(rule(written).to_string(), read);
        }
        for bad in [
            "",
            "https://a.example",
            "a.example/x",
            "a b",
            "a\nb",
            "a*.example",
            "*.1.2.3.4",
            "u@a",
            "a:70000",
        ] {
            assert!(bad.parse::<HostRule>().is_err(), "{bad}");
        }
    }

    #[test]
    fn the_proxy_dials_the_port_that_was_written_or_nothing() {
        let target = |text: &str| HostRule::of_proxied(&text.parse().ok()?, !text.contains('/'));
        for (written, read) in [
            ("http://u:1@a.example/", "a.example:80"),
            ("http://a.example:/", "a.example:80"),
            ("[::1]:81", "[::1]:81"),
        ] {
            assert_eq!(target(written), Some(rule(read)));
        }
        for bad in [
            "a.example:99999",
            "http://a.example:x/",
            "a.example:+80",
            "[::1]x:80",
        ] {
            assert_eq!(target(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_rule_covers_only_what_is_narrower() {
        for (outer, inner, expected) in [
            ("a.example", "a.example:443", true),
            ("a.example:443", "a.example", false),
            ("a.example:443", "a.example:80", false),
            ("*.example", "b.a.example", true),
            ("*.example", "*.a.example", true),
            ("*.a.example", "*.example", false),
            ("*.a.example", "a.example", false),
            ("*.a.example", "evil-a.example", false),
            ("*.example", "*", false),
            ("*:443", "10.0.0.1:443", true),
        ] {
            assert_eq!(
                rule(outer).covers(&rule(inner)),
                expected,
                "{outer} over {inner}"
            );
        }
    }

    #[test]
    fn a_private_address_needs_its_own_rule() {
        let allowed = [
            "127.0.0.1:8080",
            "10.0.0.0/8",
            "db.internal:5432",
            "fd00::/8:443",
        ]
        .map(|text| text.parse().unwrap());
        for (host, address, expected) in [
            ("localhost", "127.0.0.1:8080", true),
            ("localhost", "127.0.0.1:8081", false),
            ("localhost", "[::1]:8080", false),
            ("a.example", "[::ffff:10.9.9.9]:1", true),
            ("a.example", "192.168.0.1:5432", false),
            ("DB.internal", "192.168.0.1:5432", true),
            ("db.internal", "192.168.0.1:22", false),
            ("a.example", "[fd00::1]:443", true),
            ("a.example", "[fd00::1]:80", false),
            ("a.example", "1.1.1.1:22", true),
        ] {
            assert_eq!(
                may_dial(&allowed, host, address.parse().unwrap()),
                expected,
                "{host} at {address}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(2000))]

        #[test]
        fn a_rule_reads_back_as_itself(text in r"[*\[\]a-cA-C0-9x:./ü-]{0,16}") {
            let _ = text.parse::<PrivateRule>();
            if let Ok(read) = text.parse::<HostRule>() {
                prop_assert_eq!(read.to_string().parse(), Ok(read));
            }
        }

        #[test]
        fn no_wrapping_makes_an_address_public(four: Ipv4Addr) {
            let nat64 = std::net::Ipv6Addr::from_bits(0x64_ff9b << 96 | u128::from(four.to_bits()));
            for six in [four.to_ipv6_mapped(), four.to_ipv6_compatible(), nat64] {
                prop_assert!(is_public(four.into()) || !is_public(six.into()));
            }
        }
    }
}
