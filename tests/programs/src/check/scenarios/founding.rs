//! The five cases that ferroce began from.

use std::time::Duration;
use std::{fs, io};

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::scenarios::endpoint::*;
use crate::scenarios::librdmacm::{Id, OPTION_AFONLY, PS_TCP, Parameters};
use crate::scenarios::network::*;
use crate::scenarios::verbs::to_rtr;
use crate::scenarios::words::{statuses, verdict};

pub fn no_grh() -> io::Result<()> {
    let context = Context::open_first()?;
    let global = vector(gid_index(&context, IPV4)?, IPV4);
    note!("RTR without a GRH", "{}", verdict(to_rtr(&context, ibv_ah_attr { is_global: 0, ..global })));
    note!("RTR with one", "{}", verdict(to_rtr(&context, global)));
    Ok(())
}

pub fn ipv6_listener() -> io::Result<()> {
    for only in [None, Some(0i32), Some(1)] {
        let listener = Id::new(PS_TCP)?;
        only.map_or(Ok(()), |only| listener.set_option(OPTION_AFONLY, only))?;
        listener.bind(at("::", 0))?;
        listener.listen()?;
        for address in [IPV6, LINK_LOCAL, IPV4] {
            let label = format!("AFONLY {}, {address}", only.map_or("unset".into(), |only| only.to_string()));
            let client = Endpoint::towards(at(address, listener.source().port()))?;
            client.id.connect(Parameters::with(b""))?;
            let heard = |id: &Id| id.channel.is_readable(Duration::ZERO);
            settle(|| Ok(heard(&listener) || heard(&client.id)))?;
            if heard(&listener) {
                let server = Endpoint::new(request(&listener)?.1, IBV_QPT_RC)?;
                establish(&client, &server)?;
                note!(label, "from {}, {}", server.id.destination().ip(), client.greet(&server)?);
            } else {
                note!(label, "{}", client.id.next()?);
            }
        }
    }
    Ok(())
}

/// Whether every entry of the slave's table names the bond as its netdev.
fn names_only_the_bond(slave: &Context) -> io::Result<bool> {
    let directory = format!("/sys/class/infiniband/{}/ports/1/gid_attrs/ndevs", slave.name());
    let netdev = |index| fs::read_to_string(format!("{directory}/{index}"));
    Ok(gids(slave)?.iter().all(|entry| netdev(entry.0).is_ok_and(|name| name == "bond0\n")))
}

pub fn bonding() -> io::Result<()> {
    // Added last, so that it precedes the IPv6 address only in a table that is filled anew.
    const LATER: &str = "203.0.113.1";
    let mut devices = devices()?;
    devices.sort_by_key(Device::name);
    let slaves = [devices[0].open()?, devices[1].open()?];
    let addresses_on = |slave: &Context| {
        let table = gids(slave)?;
        Ok::<_, io::Error>(
            [IPV4, IPV6, LATER]
                .iter()
                .filter(|&&address| table.iter().any(|entry| entry.1 == as_gid(address)))
                .count(),
        )
    };
    let survey = |active: usize| {
        settle(|| Ok(addresses_on(&slaves[active])? == 3 && addresses_on(&slaves[1 - active])? == 0))?;
        note!("the addresses are on slave", "{active} alone");
        note!(
            "GIDs name the bond",
            "{}",
            names_only_the_bond(&slaves[0])? && names_only_the_bond(&slaves[1])?
        );
        let (client, server) = connected(&listening(PS_TCP, IPV4)?, IPV4)?;
        let on_active = client.id.context()?.name() == slaves[active].name();
        note!("a connection", "on the active slave {on_active}, {}", client.greet(&server)?);
        Ok::<_, io::Error>(())
    };
    let fail_over = |slave: &str| {
        change(
            &format!("ip link set bond0 type bond active_slave {slave}"),
            &format!("failover bond0 {slave}"),
        )
    };
    let path = |index, to| verdict(to_rtr(&slaves[0], vector(index, to)));

    change(&format!("ip address add {LATER}/24 dev bond0"), &format!("address add bond0 {LATER}/24"))?;
    survey(0)?;
    let (was_ipv6, was_ipv4) = (gid_index(&slaves[0], IPV6)?, gid_index(&slaves[0], LATER)?);
    note!("paths from slave 0", "{}, {}", path(was_ipv6, IPV6), path(was_ipv4, LATER));
    let listener = listening(PS_TCP, IPV4)?;

    fail_over("veth2")?;
    survey(1)?;
    let heard = listener.channel.is_readable(Duration::from_millis(300));
    note!("an id bound before", "{}", if heard { listener.next()?.to_string() } else { "no event".into() });
    note!("the same paths", "{}, {}", path(was_ipv6, IPV6), path(was_ipv4, LATER));
    drop(listener);

    fail_over("veth0")?;
    survey(0)?;
    let (ipv6, ipv4) = (gid_index(&slaves[0], IPV6)?, gid_index(&slaves[0], LATER)?);
    note!("the IPv4 address has the IPv6 one's old index", "{}", ipv4 == was_ipv6);
    note!("IPv6 from the old index", "{}", path(was_ipv6, IPV6));
    note!("paths from the new indexes", "{}, {}", path(ipv6, IPV6), path(ipv4, LATER));

    // On Linux, a third slave without an RDMA device takes over.
    change("ip link set bond0 type bond active_slave veth4", "failover bond0 none")?;
    settle(|| Ok(addresses_on(&slaves[0])? == 0))?;
    note!("binding with no active device", "{}", verdict(bound(PS_TCP, IPV4)));
    note!("resolving with no active device", "{}", resolution(IPV4)?.0);
    Ok(())
}

pub fn sgid_after_bind() -> io::Result<()> {
    for address in [IPV4, IPV6, LINK_LOCAL, "0.0.0.0", "::"] {
        let id = bound(PS_TCP, address)?;
        note!(address, "SGID {}, device {}", id.sgid(), id.context().is_ok());
    }
    Ok(())
}

pub fn newer_verbs() -> io::Result<()> {
    for post in ["ibv_post_send", "ibv_wr_send"] {
        for poll in ["ibv_poll_cq", "ibv_start_poll"] {
            let outcome = send_and_poll(post == "ibv_wr_send", poll == "ibv_start_poll");
            let words = if let Ok(words) = outcome { words } else { verdict(outcome) };
            note!(format!("{post} and {poll}"), "{words}");
        }
    }
    Ok(())
}

fn send_and_poll(new_posting: bool, new_polling: bool) -> io::Result<String> {
    let endpoint = |id: Id| {
        let fields = IBV_WC_EX_WITH_BYTE_LEN;
        let cq = id.context()?.create_cq_ex(&CqSpec { entries: 16, fields, ..Default::default() })?;
        let spec = QpSpec::new(IBV_QPT_RC, &cq);
        let spec = if new_posting { spec.with_builder() } else { spec };
        Ok::<_, io::Error>((Endpoint::with_spec(id, &spec)?, cq))
    };
    let listener = listening(PS_TCP, IPV4)?;
    let (client, client_cq) = endpoint(routed(Id::new(PS_TCP)?, listener.source())?)?;
    client.id.connect(Parameters::with(b""))?;
    let (server, server_cq) = endpoint(request(&listener)?.1)?;
    establish(&client, &server)?;

    client.memory.write(0, b"hello");
    let piece = client.memory.sge(0, 5);
    server.post_receive()?;
    if new_posting {
        let mut batch = client.qp.extended()?.start();
        batch.request(2, IBV_SEND_SIGNALED, Op::Send).sge(piece);
        batch.complete()?;
    } else {
        client.qp.post_send(&mut SendWr::new(2, Op::Send, &[piece]))?;
    }
    let wait = |cq: &CqEx| if new_polling { cq.wait_ex(1) } else { cq.wait(1) };
    Ok(format!("{}, {}", statuses(wait(&client_cq)?), server.received(wait(&server_cq)?[0], 0)))
}
