//! Unreliable datagrams: finding a service, and multicast.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::{Op, SendWr};

use crate::scenarios::endpoint::*;
use crate::scenarios::librdmacm::*;
use crate::scenarios::network::*;
use crate::scenarios::words::{gid, statuses, verdict};

const GRH_SIZE: usize = 40;

fn send(from: &Endpoint, to: &Destination) -> io::Result<String> {
    let handle = from.pd.create_ah(&to.address)?;
    from.memory.write(0, b"hello");
    from.qp
        .post_send(&mut SendWr::new(2, Op::Send, &[from.memory.sge(0, 5)]).to(&handle, to.qp_num, to.qkey))?;
    Ok(statuses(from.cq.wait(1)?))
}

fn arrival(at: &Endpoint, from: &Endpoint) -> io::Result<String> {
    let completion = at.cq.wait(1)?[0];
    let (grh, known) = (completion.wc_flags & IBV_WC_GRH != 0, completion.src_qp == from.qp.number());
    Ok(format!("{}, GRH {grh}, from the sender {known}", at.received(completion, GRH_SIZE)))
}

fn describe(to: &Destination) -> String {
    format!("to {}, hops {}, Q_Key {:#x}", gid(to.address.grh.dgid), to.address.grh.hop_limit, to.qkey)
}

pub fn unicast() -> io::Result<()> {
    for address in [IPV4, IPV6] {
        let listener = listening(PS_UDP, address)?;
        let knock = |port, data| {
            let client = Endpoint::new(routed(Id::new(PS_UDP)?, at(address, port))?, IBV_QPT_UD)?;
            client.id.connect(Parameters::with(data)).map(|()| client)
        };
        let port = listener.source().port();
        note!("181 bytes of private data", "{}", verdict(knock(port, &[1; 181])));
        note!("no listener", "{}", knock(1, b"")?.id.next()?);

        let client = knock(port, b"")?;
        request(&listener)?.1.reject(b"busy")?;
        let event = client.id.next()?;
        note!("rejected", "{event}, {}", event.data());

        let client = knock(port, b"knock")?;
        let (event, id) = request(&listener)?;
        note!("the request", "{}", event.data());
        let server = Endpoint::new(id, IBV_QPT_UD)?;
        server.post_receive()?;
        server.id.accept(Parameters::with(b"here"))?;
        let event = client.id.next()?;
        note!("the reply", "{event}, {}, {}", event.data(), describe(&event.destination));
        note!("a send", "{}", send(&client, &event.destination)?);
        note!("it arrives", "{}", arrival(&server, &client)?);
    }
    Ok(())
}

pub fn multicast() -> io::Result<()> {
    let group = at("239.1.2.3", 0);
    note!("joining without a device", "{}", verdict(bound(PS_UDP, "0.0.0.0")?.join(group)));
    note!("joining with a connected id", "{}", verdict(bound(PS_TCP, IPV4)?.join(group)));
    note!("joining the wildcard", "{}", verdict(bound(PS_UDP, IPV4)?.join(at("0.0.0.0", 0))));

    let member = Endpoint::new(bound(PS_UDP, IPV4)?, IBV_QPT_UD)?;
    member.id.resolve_address(group, 5000)?;
    note!("resolving the group", "{}", member.id.next()?);
    member.id.join(group)?;
    let event = member.id.next()?;
    note!("joining", "{event}, {}, QP {:#x}", describe(&event.destination), event.destination.qp_num);
    note!("leaving", "{}", verdict(member.id.leave(group)));
    note!("leaving twice", "{}", verdict(member.id.leave(group)));
    Ok(())
}
