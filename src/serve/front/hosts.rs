//! Counts connections by host, so that one host cannot take them all.

use std::net::{IpAddr, Ipv6Addr};

use parking_lot::Mutex;

use crate::base::Map;

#[derive(Default)]
pub(super) struct Hosts(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    all: usize,
    by_host: Map<IpAddr, usize>,
}

impl Hosts {
    /// The last fifth is kept for hosts that hold few. A peer without an address may take it too.
    pub fn have_room(&self, address: Option<IpAddr>, limit: usize) -> bool {
        let Counts { all, by_host } = &*self.0.lock();
        let held = address.and_then(|address| by_host.get(&host(address)));
        *all < if held.is_some_and(|&held| held >= FEW) { limit - limit / 5 } else { limit }
    }

    pub fn add(&self, address: Option<IpAddr>) {
        let Counts { all, by_host } = &mut *self.0.lock();
        *all += 1;
        if let Some(address) = address {
            *by_host.entry(host(address)).or_default() += 1;
        }
    }

    pub fn remove(&self, address: Option<IpAddr>) {
        let Counts { all, by_host } = &mut *self.0.lock();
        *all -= 1;
        let Some(host) = address.map(host) else { return };
        match by_host.get_mut(&host) {
            Some(held @ 2..) => *held -= 1,
            _ => drop(by_host.remove(&host)),
        }
    }
}

/// An IPv6 host can choose any address of its /64.
fn host(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

const FEW: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_network_is_one_host_and_is_forgotten_when_it_leaves() {
        let hosts = Hosts::default();
        let address = |network, own| Some(IpAddr::from([0x2001, 0xdb8, 0, network, 0, 0, 0, own]));
        for own in 0..80 {
            assert!(hosts.have_room(address(1, own), 100));
            hosts.add(address(1, own));
        }
        assert!(!hosts.have_room(address(1, 80), 100));
        assert!(hosts.have_room(address(2, 0), 100) && hosts.have_room(None, 100));
        (0..80).for_each(|own| hosts.remove(address(1, own)));
        assert!(hosts.0.lock().by_host.is_empty());
    }
}
