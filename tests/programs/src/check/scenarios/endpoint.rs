//! The usual steps of an rdma_cm program, for scenarios that are about something else.

use std::io;
use std::net::SocketAddr;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::scenarios::librdmacm::{Channel, Event, Id, PS_TCP, Parameters};
use crate::scenarios::network::at;
use crate::scenarios::words::{statuses, verdict};

/// Where received bytes land in an endpoint's memory.
pub const INBOX: usize = 1024;

/// An id with a queue pair and memory. The id comes first, so that its queue pair is destroyed first.
pub struct Endpoint {
    pub id: Id,
    pub qp: Qp,
    pub cq: Cq,
    pub pd: Pd,
    pub memory: Mr,
}

impl Endpoint {
    pub fn new(id: Id, kind: ibv_qp_type) -> io::Result<Self> {
        let cq = id.context()?.create_cq(16, None)?;
        Self::with_spec(id, &QpSpec::new(kind, &cq))
    }

    pub fn with_spec(id: Id, spec: &QpSpec) -> io::Result<Self> {
        let pd = id.context()?.alloc_pd()?;
        let memory = pd.register_new(4096, ALL_ACCESS)?;
        // SAFETY: the endpoint drops the id first, and no scenario takes the QP out of it.
        let qp = unsafe { id.create_qp(&pd, spec)? };
        Ok(Self { id, qp, cq: spec.send_cq.clone(), pd, memory })
    }

    /// A client that is ready to connect.
    pub fn towards(address: SocketAddr) -> io::Result<Self> {
        Self::new(routed(Id::new(PS_TCP)?, address)?, IBV_QPT_RC)
    }

    pub fn post_receive(&self) -> io::Result<()> {
        Ok(self.qp.post_recv(&mut RecvWr::new(1, &[self.memory.sge(INBOX, 256)]))?)
    }

    /// Sends five bytes, and says what became of them.
    pub fn greet(&self, peer: &Self) -> io::Result<String> {
        self.memory.write(0, b"hello");
        peer.post_receive()?;
        self.qp.post_send(&mut SendWr::new(2, Op::Send, &[self.memory.sge(0, 5)]))?;
        Ok(format!("{}, {}", statuses(self.cq.wait(1)?), peer.received(peer.cq.wait(1)?[0], 0)))
    }

    /// The text that a completion brought, after `skip` bytes.
    pub fn received(&self, completion: ibv_wc, skip: usize) -> String {
        let bytes = self.memory.read(INBOX + skip, (completion.byte_len as usize).saturating_sub(skip));
        format!("{} {:?}", status_text(completion.status), String::from_utf8_lossy(&bytes))
    }
}

/// The id's next event, which has to be this one.
pub fn expect(id: &Id, name: &str) -> io::Result<Event> {
    let event = id.next()?;
    if event.name == name { Ok(event) } else { Err(io::Error::other(format!("{event} instead of {name}"))) }
}

pub fn bound(port_space: u32, address: &str) -> io::Result<Id> {
    let id = Id::new(port_space)?;
    id.bind(at(address, 0)).map(|()| id)
}

pub fn listening(port_space: u32, address: &str) -> io::Result<Id> {
    let id = bound(port_space, address)?;
    id.listen().map(|()| id)
}

/// Resolves the address and the route.
pub fn routed(id: Id, address: SocketAddr) -> io::Result<Id> {
    id.resolve_address(address, 10_000)?;
    expect(&id, "ADDR_RESOLVED")?;
    id.resolve_route()?;
    expect(&id, "ROUTE_RESOLVED").map(|_| id)
}

/// The listener's next request, and its id, moved to a channel of its own.
pub fn request(listener: &Id) -> io::Result<(Event, Id)> {
    let mut event = expect(listener, "CONNECT_REQUEST")?;
    let mut id = event.request.take().expect("a request has an id");
    id.migrate(Channel::new()?)?;
    Ok((event, id))
}

/// Accepts a client's request, and waits until both are established.
pub fn establish(client: &Endpoint, server: &Endpoint) -> io::Result<()> {
    server.id.accept(Parameters::with(b""))?;
    expect(&client.id, "ESTABLISHED")?;
    expect(&server.id, "ESTABLISHED").map(drop)
}

/// A client of the listener at `address`, and its server.
pub fn connected(listener: &Id, address: &str) -> io::Result<(Endpoint, Endpoint)> {
    let client = Endpoint::towards(at(address, listener.source().port()))?;
    client.id.connect(Parameters::with(b""))?;
    let server = Endpoint::new(request(listener)?.1, IBV_QPT_RC)?;
    establish(&client, &server).map(|()| (client, server))
}

/// What a new id is told when it resolves `address`.
pub fn resolution(address: &str) -> io::Result<(String, Id)> {
    let id = Id::new(PS_TCP)?;
    let started = id.resolve_address(at(address, 7471), 500);
    Ok((if started.is_ok() { id.next()?.to_string() } else { verdict(started) }, id))
}
