//! Changes to the network while a program runs.

use std::io;
use std::time::Duration;

use ferroce_verbs::abi::*;
use ferroce_verbs::{Context, PATIENCE};

use crate::scenarios::endpoint::*;
use crate::scenarios::librdmacm::PS_TCP;
use crate::scenarios::network::*;
use crate::scenarios::verbs::to_rtr;
use crate::scenarios::words::{async_event_name, port_state, verdict};

/// Waits for one kind of event, and names every kind that came up to then or is waiting.
pub fn events_until(context: &Context, last: ibv_event_type) -> io::Result<String> {
    let (mut names, mut patience) = (Vec::new(), PATIENCE);
    while let Some(event) = context.async_event(patience)? {
        names.push(async_event_name(event.event_type)?);
        if event.event_type == last {
            patience = Duration::ZERO;
        }
    }
    names.dedup();
    Ok(names.join(", "))
}

fn table(context: &Context) -> io::Result<String> {
    Ok(gids(context)?.iter().map(|entry| entry.1.to_string()).collect::<Vec<_>>().join(" "))
}

pub fn link_flap() -> io::Result<()> {
    let context = Context::open_first()?;
    change("ip link set veth1 down", "link veth0 down")?;
    note!(
        "the cable is pulled",
        "{}; {}",
        events_until(&context, IBV_EVENT_PORT_ERR)?,
        port_state(&context)?
    );
    note!("the GIDs", "{}", table(&context)?);
    note!("binding", "{}", verdict(bound(PS_TCP, IPV4)));
    change("ip link set veth1 up", "link veth0 up")?;
    note!("it is back", "{}; {}", events_until(&context, IBV_EVENT_PORT_ACTIVE)?, port_state(&context)?);
    let (client, server) = connected(&listening(PS_TCP, IPV4)?, IPV4)?;
    note!("a send", "{}", client.greet(&server)?);
    Ok(())
}

pub fn address_change() -> io::Result<()> {
    const SECOND: &str = "203.0.113.1";
    const THIRD: &str = "203.0.113.2";
    let context = Context::open_first()?;
    let edit = |on_linux: &str, on_fabric: &str, address: &str| {
        change(
            &format!("ip address {on_linux} {address}/24 dev veth0"),
            &format!("address {on_fabric} veth0 {address}/24"),
        )?;
        settle(|| Ok(find_gid(&context, address)?.is_some() == (on_linux == "add")))?;
        Ok::<_, io::Error>(format!("{}; {}", events_until(&context, IBV_EVENT_GID_CHANGE)?, table(&context)?))
    };
    note!("binding before", "{}", verdict(bound(PS_TCP, SECOND)));
    note!("an address is added", "{}", edit("add", "add", SECOND)?);
    let index = gid_index(&context, SECOND)?;
    let (client, server) = connected(&listening(PS_TCP, SECOND)?, SECOND)?;
    note!("a send from it", "{}", client.greet(&server)?);
    drop((client, server));

    note!("it is removed", "{}", edit("del", "remove", SECOND)?);
    note!("binding", "{}", verdict(bound(PS_TCP, SECOND)));
    note!("resolving", "{}", resolution(SECOND)?.0);
    note!("its old index", "{}", verdict(to_rtr(&context, vector(index, IPV4))));
    note!("another is added", "{}", edit("add", "add", THIRD)?);
    note!("a path from that", "{}", verdict(to_rtr(&context, vector(gid_index(&context, THIRD)?, THIRD))));
    Ok(())
}

pub fn mtu_change() -> io::Result<()> {
    let context = Context::open_first()?;
    for mtu in [1500, 4200, 2200, 1280] {
        change(&format!("ip link set veth0 mtu {mtu}"), &format!("mtu veth0 {mtu}"))?;
        let (client, _server) = connected(&listening(PS_TCP, IPV4)?, IPV4)?;
        let (port, path) = (context.query_port(1)?.active_mtu, client.qp.query(IBV_QP_PATH_MTU)?.0.path_mtu);
        note!(format!("a netdev MTU of {mtu}"), "the port's is {}, a path's {}", 128 << port, 128 << path);
    }
    Ok(())
}

pub fn device_removal() -> io::Result<()> {
    let (wildcard, listener) = (listening(PS_TCP, "0.0.0.0")?, listening(PS_TCP, IPV4)?);
    let (client, server) = connected(&wildcard, IPV4)?;
    let context = Context::open_first()?;
    let name = context.name();
    // Linux cannot take Soft-RoCE away from a program, so its command ends only when this process has.
    start_change(&format!("rdma link delete {name}"), &format!("remove {name}"))?;
    note!("a listener on the device", "{}", listener.next()?);
    for (label, end) in [("a client", &client), ("a server", &server)] {
        // Whichever end is removed first disconnects the other.
        let event = end.id.next()?;
        note!(label, "{}", if event.name == "DISCONNECTED" { end.id.next()? } else { event });
    }
    note!("a wildcard listener hears of it", "{}", wildcard.channel.is_readable(Duration::ZERO));
    settle(|| Ok(ferroce_verbs::devices()?.is_empty()))?;
    note!("binding", "{}", verdict(bound(PS_TCP, IPV4)));
    let event = context.async_event(Duration::from_millis(500))?;
    note!(
        "the context",
        "{}",
        event.map_or(Ok("no event".into()), |event| async_event_name(event.event_type))?
    );
    note!("a new protection domain", "{}", verdict(context.alloc_pd()));
    Ok(())
}
