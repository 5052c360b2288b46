//! `net.cidr_*`.

use std::net::IpAddr;

use ipnet::IpNet;
use regorus::Value;

use super::{Builtin, as_strings, builtin};
use crate::policy::rego::value::{as_sequence, as_str, create_set, iterate_entries};

pub const BUILTINS: &[Builtin] = &[
    builtin("net.cidr_is_valid", 1, |arguments| {
        Some(as_str(arguments.first()?).and_then(parse_network).is_some().into())
    }),
    builtin("net.cidr_contains", 2, |arguments| {
        let [outer, inner] = as_strings(arguments)?;
        Some(contains(outer, inner)?.into())
    }),
    builtin("net.cidr_intersects", 2, |arguments| {
        let [left, right] = as_strings(arguments)?.map(parse_network);
        let (left, right) = (left?, right?);
        Some((left.contains(&right) || right.contains(&left)).into())
    }),
    builtin("net.cidr_contains_matches", 2, find_containing_pairs),
    builtin("net.cidr_expand", 1, |arguments| {
        let network = parse_network(as_str(arguments.first()?)?)?;
        let addresses = network.subnets(network.max_prefix_len()).ok()?;
        Some(create_set(addresses.map(|host| host.addr().to_canonical().to_string().into())))
    }),
    builtin("net.cidr_merge", 1, merge_networks),
];

/// As in Go, `::ffff:10.0.0.0/104` is `10.0.0.0/8`.
pub fn parse_network(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    let length = length.parse().ok().filter(|_| !length.starts_with('+'))?;
    let network = IpNet::new(address.parse().ok()?, length).ok()?.trunc();
    let canonical = network.addr().to_canonical();
    if canonical == network.addr() {
        return Some(network);
    }
    IpNet::new(canonical, length.checked_sub(96)?).ok()
}

fn contains(outer: &str, inner: &str) -> Option<bool> {
    let address = inner.parse::<IpAddr>().map(|address| IpNet::from(address.to_canonical()));
    let (outer, inner) = (parse_network(outer)?, address.ok().or_else(|| parse_network(inner))?);
    // Go compares the last address too, which may be an IPv4-mapped one.
    Some(outer.contains(&inner) && outer.contains(&inner.broadcast().to_canonical()))
}

fn find_containing_pairs(arguments: &[Value]) -> Option<Value> {
    fn list_networks(operand: &Value) -> Option<Vec<(Value, &str)>> {
        match operand {
            Value::String(text) => Some(vec![(operand.clone(), &**text)]),
            Value::Null | Value::Bool(_) | Value::Number(_) => None,
            _ => iterate_entries(operand)
                .map(|(key, item)| {
                    Some((
                        key,
                        as_str(item).or(as_str(item.as_array().map_or(item, |_| &item[0])))?,
                    ))
                })
                .collect(),
        }
    }
    let (outers, inners) = (list_networks(arguments.first()?)?, list_networks(arguments.get(1)?)?);
    let mut pairs = Vec::new();
    for (outer_key, outer) in &outers {
        for (inner_key, inner) in &inners {
            if contains(outer, inner)? {
                pairs.push(Value::from(vec![outer_key.clone(), inner_key.clone()]));
            }
        }
    }
    Some(create_set(pairs))
}

fn merge_networks(arguments: &[Value]) -> Option<Value> {
    let parse = |item| {
        let text = as_str(item)?;
        let Ok(address) = text.parse::<std::net::Ipv4Addr>() else {
            // OPA stores IPv4 inside `::ffff:0:0/96`, and merges it with IPv6 networks around that.
            return parse_network(text).filter(|network| {
                network.addr().is_ipv4() != text.contains(':')
                    && !matches!(network.addr(), IpAddr::V6(address) if address.segments()[0] == 0)
            });
        };
        // Go gives a bare address the mask of its class.
        let length = match address.octets()[0] {
            ..128 => 8,
            128..192 => 16,
            _ => 24,
        };
        // OPA keeps the host bits of an address that is not merged with another.
        IpNet::new(address.into(), length).ok().filter(|network| network.trunc() == *network)
    };
    let networks = as_sequence(arguments.first()?)?.map(parse).collect::<Option<Vec<_>>>()?;
    Some(create_set(IpNet::aggregate(&networks).iter().map(|network| network.to_string().into())))
}
