//! Loopback ports that stay ours while their server is down.
//!
//! They lie outside the ephemeral range, so that no outgoing connection takes one. Other owners are
//! kept away by an abstract socket named after the port, which the kernel releases however its
//! holder ends.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{fs, io};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::error::IoContext;
use crate::{Result, wait};

const CANDIDATES: RangeInclusive<u16> = 10_000..=u16::MAX;
const DEFAULT_EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;

/// A free port that no other `Port` on this machine gets until this one is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _reservation: UnixDatagram,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let ephemeral = ephemeral_range().unwrap_or(DEFAULT_EPHEMERAL);
        let mut candidates: Vec<_> = CANDIDATES
            .filter(|number| !ephemeral.contains(number))
            .collect();
        if candidates.is_empty() {
            candidates.extend(CANDIDATES);
        }
        fastrand::shuffle(&mut candidates);
        let port = candidates
            .into_iter()
            .find_map(|number| Self::try_reserve(number).ok());
        port.ok_or(io::ErrorKind::AddrNotAvailable)
            .context("find a free port")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// Takes the port used last time, or another if something else now listens there.
    pub(crate) fn reserve_preferring(remembered: Option<u16>) -> Result<Self> {
        let Some(number) = remembered else {
            return Self::reserve();
        };
        wait::for_value(Duration::from_secs(1), || Self::try_reserve(number).ok())
            .map(Ok)
            .unwrap_or_else(|| {
                tracing::warn!(
                    port = number,
                    "a remembered port is taken; choosing another"
                );
                Self::reserve()
            })
    }

    fn try_reserve(number: u16) -> io::Result<Self> {
        let reservation = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!(
            "toolbus-port-{number}"
        ))?)?;
        // The probe is bound but never listens, so a copy held by a child that another thread is
        // spawning cannot block the server.
        let probe = net::socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        net::sockopt::set_socket_reuseaddr(&probe, true)?;
        net::bind(&probe, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, number))?;
        Ok(Self {
            number,
            _reservation: reservation,
        })
    }
}

fn ephemeral_range() -> Option<RangeInclusive<u16>> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut bounds = text.split_whitespace();
    Some(bounds.next()?.parse().ok()?..=bounds.next()?.parse().ok()?)
}
