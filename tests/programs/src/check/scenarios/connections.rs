//! Reliable connections, from the request to the end.

use std::process::Command;
use std::time::Duration;
use std::{env, io, thread};

use ferroce_verbs::abi::*;
use ferroce_verbs::{Op, PATIENCE, SendWr, check};

use crate::scenarios::endpoint::*;
use crate::scenarios::librdmacm::*;
use crate::scenarios::network::*;
use crate::scenarios::words::{gid, state, statuses, verdict};

fn parameters(event: &Event) -> String {
    let Parameters {
        responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, ..
    } = event.connection;
    format!(
        "{}, responder {responder_resources}, initiator {initiator_depth}, flow control {flow_control}, \
         retries {retry_count}, RNR retries {rnr_retry_count}",
        event.data()
    )
}

fn attributes(end: &Endpoint) -> io::Result<String> {
    let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC;
    let now = end.qp.query(mask | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY)?.0;
    let (route, mtu) = (now.ah_attr.grh, 128 << now.path_mtu);
    Ok(format!(
        "{}, to {}, class {}, hops {}, MTU {mtu}, reads out {} in {}, retries {}, RNR retries {}",
        state(&end.qp)?,
        gid(route.dgid),
        route.traffic_class,
        route.hop_limit,
        now.max_rd_atomic,
        now.max_dest_rd_atomic,
        now.retry_cnt,
        now.rnr_retry
    ))
}

/// A client with a short ACK timeout, which also shortens the wait for `TIMEWAIT_EXIT`.
fn brisk_client(listener: &Id) -> io::Result<Endpoint> {
    let id = Id::new(PS_TCP)?;
    id.set_option(OPTION_ACK_TIMEOUT, 14u8)?;
    id.set_option(OPTION_TOS, 32u8)?;
    Endpoint::new(routed(id, at(IPV4, listener.source().port()))?, IBV_QPT_RC)
}

pub fn connect() -> io::Result<()> {
    let listener = listening(PS_TCP, "0.0.0.0")?;
    let client = brisk_client(&listener)?;
    note!("a new queue pair", "{}", state(&client.qp)?);
    note!("57 bytes of private data", "{}", verdict(client.id.connect(Parameters::with(&[1; 57]))));
    let asked = Parameters { responder_resources: 2, initiator_depth: 4, ..Parameters::with(b"knock") };
    client.id.connect(Parameters { flow_control: 1, retry_count: 6, rnr_retry_count: 9, ..asked })?;
    note!("connecting twice", "{}", verdict(client.id.connect(asked)));

    let (event, id) = request(&listener)?;
    note!("the request", "{}", parameters(&event));
    note!("it names the client's queue pair", "{}", event.connection.qp_num == client.qp.number());
    let mirrored = id.source() == client.id.destination() && id.destination() == client.id.source();
    note!("its addresses mirror the client's", "{mirrored}");
    note!("its GIDs", "{} to {}", id.sgid(), id.dgid());
    let server = Endpoint::new(id, IBV_QPT_RC)?;
    let granted = Parameters { responder_resources: 4, initiator_depth: 2, ..Parameters::with(b"come in") };
    server.id.accept(Parameters { rnr_retry_count: 5, ..granted })?;
    let event = client.id.next()?;
    note!("the client", "{event}, {}", parameters(&event));
    note!("the server", "{}", server.id.next()?);
    note!("the client's queue pair", "{}", attributes(&client)?);
    note!("the client's ACK timeout", "{}", client.qp.query(IBV_QP_TIMEOUT)?.0.timeout);
    note!("the server's queue pair", "{}", attributes(&server)?);
    note!("notifying too late", "{}", verdict(server.id.notify_established()));
    note!("rejecting too late", "{}", verdict(server.id.reject(b"")));

    note!("a send", "{}", client.greet(&server)?);
    note!("an answer", "{}", server.greet(&client)?);
    let read = Op::Read(server.memory.remote(INBOX));
    client.qp.post_send(&mut SendWr::new(3, read, &[client.memory.sge(64, 5)]))?;
    note!("a read", "{} {}", statuses(client.cq.wait(1)?), client.memory.read(64, 5).escape_ascii());

    client.post_receive()?;
    client.id.disconnect()?;
    note!("the client's receive after it disconnects", "{}", statuses(client.cq.wait(1)?));
    note!("the server", "{}, its queue pair {}", server.id.next()?, state(&server.qp)?);
    note!("the client hears before the server answers", "{}", client.id.channel.is_readable(Duration::ZERO));
    server.id.disconnect()?;
    note!("the client", "{}, then {}", client.id.next()?, client.id.next()?);
    note!("the server", "{}, its queue pair {}", server.id.next()?, state(&server.qp)?);
    note!("disconnecting twice", "{}", verdict(client.id.disconnect()));
    Ok(())
}

pub fn reject() -> io::Result<()> {
    let knock = |port| {
        let client = Endpoint::towards(at(IPV4, port))?;
        client.id.connect(Parameters::with(b"")).map(|()| client)
    };
    let listener = bound(PS_TCP, IPV4)?;
    let port = listener.source().port();
    note!("a port that is only bound", "{}", knock(port)?.id.next()?);
    listener.listen()?;
    note!("a listener on another address", "{}", {
        let other = listening(PS_TCP, IPV6)?;
        knock(other.source().port())?.id.next()?
    });

    let (client, id) = (knock(port)?, request(&listener)?.1);
    note!("rejecting with 149 bytes", "{}", verdict(id.reject(&[1; 149])));
    id.reject(b"busy")?;
    let event = client.id.next()?;
    note!("rejected", "{event}, {}, the queue pair {}", event.data(), state(&client.qp)?);
    note!("connecting again", "{}", verdict(client.id.connect(Parameters::with(b""))));

    let client = knock(port)?;
    drop(request(&listener)?);
    note!("the server destroys the request", "{}", client.id.next()?);

    let (client, server) = (knock(port)?, Endpoint::new(request(&listener)?.1, IBV_QPT_RC)?);
    note!("accepting with 197 bytes", "{}", verdict(server.id.accept(Parameters::with(&[1; 197]))));
    note!("the client", "{}", client.id.next()?);

    let (client, server) = (knock(port)?, Endpoint::new(request(&listener)?.1, IBV_QPT_RC)?);
    server.id.accept(Parameters::with(b""))?;
    client.id.channel.is_readable(PATIENCE);
    drop(client);
    note!("the client goes before it reads the reply", "{}", server.id.next()?);

    let client = knock(port)?;
    listener.channel.is_readable(PATIENCE);
    drop(listener);
    note!("the listener goes before it reads the request", "{}", client.id.next()?);

    let (client, server) = connected(&listening(PS_TCP, IPV4)?, IPV4)?;
    drop(server);
    note!("the server destroys a connection", "{}", client.id.next()?);
    Ok(())
}

fn epoll_reports(channel: &Channel, timeout_ms: i32) -> bool {
    let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
    // SAFETY: one valid event, and a descriptor that only this function uses.
    unsafe {
        let epoll = libc::epoll_create1(libc::EPOLL_CLOEXEC);
        libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, channel.fd(), &mut event);
        let ready = libc::epoll_wait(epoll, &mut event, 1, timeout_ms);
        libc::close(epoll);
        ready == 1
    }
}

pub fn channels() -> io::Result<()> {
    let readiness = |channel: &Channel| {
        format!("poll {}, epoll {}", channel.is_readable(Duration::ZERO), epoll_reports(channel, 0))
    };
    let mut id = Id::new(PS_TCP)?;
    let first = id.channel.clone();
    // SAFETY: a live descriptor.
    check(unsafe { libc::fcntl(first.fd(), libc::F_SETFL, libc::O_NONBLOCK) })?;
    note!("an empty channel", "{}, {}", readiness(&first), verdict(first.take()));
    id.resolve_address(at(IPV4, 7471), 5000)?;
    note!("epoll wakes", "{}", epoll_reports(&first, PATIENCE.as_millis() as i32));
    note!("with an event", "{}", readiness(&first));

    id.migrate(Channel::new()?)?;
    note!("the old channel after migration", "{}, {}", readiness(&first), verdict(first.take()));
    note!("the new channel", "{}, {}", readiness(&id.channel), id.channel.take()?);
    note!("once it is read", "{}", readiness(&id.channel));
    id.resolve_route()?;
    note!("a blocking read", "{}", id.channel.take()?);

    let doomed = Id::new(PS_TCP)?;
    let channel = doomed.channel.clone();
    doomed.resolve_address(at(IPV4, 7471), 5000)?;
    channel.is_readable(PATIENCE);
    drop(doomed);
    note!("destroying an id takes its events along", "{}", readiness(&channel));
    Ok(())
}

/// The other process of [`peer_death`].
pub fn dying_client(port: &str) -> io::Result<()> {
    let port = port.parse().expect("a port");
    let client = Endpoint::towards(at(IPV4, port))?;
    client.id.connect(Parameters { retry_count: 1, ..Parameters::with(b"") })?;
    expect(&client.id, "ESTABLISHED")?;
    thread::sleep(PATIENCE);
    Ok(())
}

pub fn peer_death() -> io::Result<()> {
    let listener = listening(PS_TCP, IPV4)?;
    let port = listener.source().port().to_string();
    let mut peer = Command::new(env::current_exe()?).args(["scenario", "dying_client", &port]).spawn()?;
    let server = Endpoint::new(request(&listener)?.1, IBV_QPT_RC)?;
    server.id.set_option(OPTION_ACK_TIMEOUT, 12u8)?;
    server.id.accept(Parameters::with(b""))?;
    note!("the survivor", "{}", server.id.next()?);
    peer.kill()?;
    peer.wait()?;
    note!("after SIGKILL", "{}, the queue pair {}", server.id.next()?, state(&server.qp)?);
    server.post_receive()?;
    server.qp.post_send(&mut SendWr::new(0, Op::Send, &[server.memory.sge(0, 5)]))?;
    note!("a send, and a waiting receive", "{}", statuses(server.cq.wait(2)?));
    note!("disconnecting", "{}", verdict(server.id.disconnect()));
    Ok(())
}
