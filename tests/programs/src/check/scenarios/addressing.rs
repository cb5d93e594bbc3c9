//! Binding and resolving.

use std::io;
use std::net::Ipv6Addr;

use ferroce_verbs::abi::*;

use crate::scenarios::endpoint::*;
use crate::scenarios::librdmacm::*;
use crate::scenarios::network::*;
use crate::scenarios::words::{gid, verdict};

fn bind_to(address: &str, port: u16, options: &[i32]) -> io::Result<Id> {
    let id = Id::new(PS_TCP)?;
    options.iter().try_for_each(|&option| id.set_option(option, 1i32))?;
    id.bind(at(address, port)).map(|()| id)
}

pub fn bind() -> io::Result<()> {
    note!("an unknown port space", "{}", verdict(Id::new(7)));
    note!("an address of another host", "{}", verdict(bound(PS_TCP, SILENT)));
    note!("an IPv6 address of another host", "{}", verdict(bound(PS_TCP, "2001:db8::99")));
    let unscoped = format!("[{LINK_LOCAL}]:0").parse().expect("an address");
    note!("a link-local address without a scope", "{}", verdict(Id::new(PS_TCP)?.bind(unscoped)));
    note!("the IPoIB port space on Ethernet", "{}", verdict(bound(PS_IPOIB, IPV4)));
    note!("a loopback address has a device", "{}", bound(PS_TCP, "127.0.0.1")?.context().is_ok());

    let first = bound(PS_TCP, IPV4)?;
    let port = first.source().port();
    note!("port 0 becomes an ephemeral one", "{}", port >= 32768);
    note!("binding twice", "{}", verdict(first.bind(at(IPV4, 0))));
    note!("the same address and port", "{}", verdict(bind_to(IPV4, port, &[])));
    note!("the wildcard on that port", "{}", verdict(bind_to("0.0.0.0", port, &[])));
    note!("the IPv6 wildcard on that port", "{}", verdict(bind_to("::", port, &[])));
    note!("the same with AFONLY", "{}", verdict(bind_to("::", port, &[OPTION_AFONLY])));
    note!("another address on that port", "{}", verdict(bind_to(IPV6, port, &[])));
    note!("another port space", "{}", verdict(Id::new(PS_UDP)?.bind(at(IPV4, port))));
    drop(first);

    let first = bind_to(IPV4, port, &[OPTION_REUSEADDR])?;
    let second = bind_to(IPV4, port, &[OPTION_REUSEADDR])?;
    note!("listening on a shared port", "{}", verdict(first.listen()));
    drop(second);
    note!("listening once it is free", "{}", verdict(first.listen()));
    note!("listening twice", "{}", verdict(first.listen()));
    note!("sharing a listener's port", "{}", verdict(bind_to(IPV4, port, &[OPTION_REUSEADDR])));
    note!("AFONLY on a listener", "{}", verdict(first.set_option(OPTION_AFONLY, 1i32)));
    note!("an option of the wrong size", "{}", verdict(first.set_option(OPTION_TOS, 0i32)));
    note!("an unknown option", "{}", verdict(first.set_option(99, 0i32)));
    note!(
        "an ACK timeout for datagrams",
        "{}",
        verdict(Id::new(PS_UDP)?.set_option(OPTION_ACK_TIMEOUT, 14u8))
    );

    let unbound = Id::new(PS_TCP)?;
    unbound.listen()?;
    note!("listening unbound binds to", "{}", unbound.source().ip());
    Ok(())
}

pub fn resolve() -> io::Result<()> {
    for address in [IPV4, IPV6, LINK_LOCAL] {
        let (event, id) = resolution(address)?;
        note!(address, "{event}, from {}, GIDs {} to {}", id.source().ip(), id.sgid(), id.dgid());
    }
    for address in [SILENT, UNROUTED, "2001:db8:1::1"] {
        note!(address, "{}", resolution(address)?.0);
    }

    let id = bound(PS_TCP, IPV4)?;
    note!("a route before the address", "{}", verdict(id.resolve_route()));
    note!("IPv6 from an IPv4 address", "{}", verdict(id.resolve_address(at(IPV6, 1), 500)));
    id.resolve_address(at(UNROUTED, 1), 500)?;
    note!("no route from a bound id", "{}", id.next()?);
    id.resolve_address(at(IPV4, 1), 500)?;
    note!("another try", "{}", id.next()?);
    note!("resolving twice", "{}", verdict(id.resolve_address(at(IPV4, 1), 500)));
    note!("connecting before the route", "{}", verdict(id.connect(Parameters::with(b""))));
    note!("rejecting without a request", "{}", verdict(id.reject(b"")));
    note!("disconnecting without a connection", "{}", verdict(id.disconnect()));
    id.resolve_route()?;
    note!("the route", "{}", id.next()?);
    note!("the route twice", "{}", verdict(id.resolve_route()));
    Ok(())
}

/// Soft-RoCE has no InfiniBand ports, so this one runs on the emulator alone.
pub fn infiniband() -> io::Result<()> {
    let id = bound(PS_IPOIB, IPV4)?;
    let context = id.context()?;
    let port_gid = Ipv6Addr::from(context.query_gid(1, 0)?);
    note!("SGID after bind", "prefix {:x}, the port's: {}", id.sgid().segments()[0], id.sgid() == port_gid);
    note!("SGID for the wildcard", "{}", bound(PS_IPOIB, "0.0.0.0")?.sgid());

    let (client, server) = connected(&listening(PS_TCP, IPV4)?, IPV4)?;
    let path = client.qp.query(IBV_QP_AV)?.0.ah_attr;
    note!(
        "the path leads to the port's LID",
        "{}",
        path.dlid == context.query_port(1)?.lid && path.dlid != 0
    );
    note!("the path has a GRH", "{}", path.is_global != 0 && gid(path.grh.dgid) == port_gid);
    note!("a send", "{}", client.greet(&server)?);

    let by_lid = ibv_ah_attr { is_global: 0, ..path };
    note!("an address without a GRH", "{}", verdict(crate::scenarios::verbs::to_rtr(&context, by_lid)));
    Ok(())
}
