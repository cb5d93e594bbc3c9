//! The part of librdmacm that the scenarios call. It is loaded at run time, as libibverbs is.

use std::ffi::{c_char, c_int, c_void};
use std::net::{Ipv6Addr, SocketAddr};
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fmt, io, mem, slice};

use ferroce_verbs::abi::*;
use ferroce_verbs::{Context, Handle, PATIENCE, Pd, Qp, QpSpec, check, symbol};
use socket2::{SockAddr, SockAddrStorage};

use crate::scenarios::words::{c_text, errno_name, gid};

pub const PS_IPOIB: u32 = 0x0002;
pub const PS_TCP: u32 = 0x0106;
pub const PS_UDP: u32 = 0x0111;

pub const OPTION_TOS: c_int = 0;
pub const OPTION_REUSEADDR: c_int = 1;
pub const OPTION_AFONLY: c_int = 2;
pub const OPTION_ACK_TIMEOUT: c_int = 3;

/// Calls a function of `rdma_cma.h` by name. The argument types are those of its prototype.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let function = function(concat!(stringify!($name), "\0"));
        // SAFETY: the types are the prototype's, and the wrappers pass only live objects.
        unsafe { mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(function)($($argument),*) }
    }};
}

/// Calls a function of `rdma_cma.h` that takes the id first and reports through `errno`.
macro_rules! on_id {
    ($id:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        check(call!($name($id.raw => *mut RawId $(, $argument => $type)*) -> c_int))
    };
}

fn function(name: &str) -> *mut c_void {
    static LOADED: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: the name is a C string.
        !unsafe { libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.is_null()
    });
    assert!(*LOADED, "cannot load librdmacm");
    let name = std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).expect("a C string");
    symbol(name).unwrap_or_else(|| panic!("librdmacm lacks {name:?}")).as_ptr()
}

/// The start of `struct rdma_cm_id`.
#[repr(C)]
struct RawId {
    verbs: *mut ibv_context,
    channel: *mut c_int,
    context: *mut c_void,
    qp: *mut ibv_qp,
    source: libc::sockaddr_storage,
    destination: libc::sockaddr_storage,
    sgid: ibv_gid,
    dgid: ibv_gid,
}

/// `struct rdma_conn_param`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Parameters {
    pub private_data: *const u8,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

impl Parameters {
    pub fn with(data: &'static [u8]) -> Self {
        let usual = Self { responder_resources: 1, initiator_depth: 1, retry_count: 7, ..Self::default() };
        Self { private_data: data.as_ptr(), private_data_len: data.len() as u8, rnr_retry_count: 7, ..usual }
    }
}

/// `struct rdma_ud_param`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Destination {
    private_data: *const u8,
    private_data_len: u8,
    pub address: ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

/// `struct rdma_cm_event`, with the larger member of its union.
#[repr(C)]
#[derive(Clone, Copy)]
struct RawEvent {
    id: *mut RawId,
    listen_id: *mut RawId,
    kind: c_int,
    status: c_int,
    parameters: Destination,
}

/// An event, already acknowledged. It prints as its name, and its status if that is not zero.
pub struct Event {
    pub name: String,
    status: i32,
    pub private_data: Vec<u8>,
    pub connection: Parameters,
    pub destination: Destination,
    /// The new id of a connection request.
    pub request: Option<Id>,
}

impl Event {
    /// The private data's text, and the size that it was padded to.
    pub fn data(&self) -> String {
        let text = String::from_utf8_lossy(&self.private_data);
        format!("{:?} in {} bytes", text.trim_end_matches('\0'), self.private_data.len())
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            0 => f.write_str(&self.name),
            ..0 => write!(f, "{} -{}", self.name, errno_name(-self.status)),
            reason => write!(f, "{} {reason}", self.name),
        }
    }
}

/// `struct rdma_event_channel`, which is just its descriptor.
pub struct Channel(*mut c_int);

impl Channel {
    pub fn new() -> io::Result<Rc<Self>> {
        let raw = call!(rdma_create_event_channel() -> *mut c_int);
        if raw.is_null() { Err(io::Error::last_os_error()) } else { Ok(Rc::new(Self(raw))) }
    }

    pub fn fd(&self) -> c_int {
        // SAFETY: the channel is live.
        unsafe { *self.0 }
    }

    pub fn is_readable(&self, patience: Duration) -> bool {
        let mut wanted = libc::pollfd { fd: self.fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: one valid entry.
        unsafe { libc::poll(&mut wanted, 1, patience.as_millis() as c_int) == 1 }
    }

    /// The next event, which must come in time.
    pub fn next(self: &Rc<Self>) -> io::Result<Event> {
        if self.is_readable(PATIENCE) { self.take() } else { Err(io::Error::other("no rdma_cm event came")) }
    }

    /// `rdma_get_cm_event`.
    pub fn take(self: &Rc<Self>) -> io::Result<Event> {
        let mut event = null_mut();
        check(call!(rdma_get_cm_event(self.0 => *mut c_int, &mut event => *mut *mut RawEvent) -> c_int))?;
        // SAFETY: the event and its private data live until they are acknowledged. Both members of the
        // union are plain data, and start with that data's address and length.
        let (raw, connection, private_data) = unsafe {
            let connection: Parameters = (&raw const (*event).parameters).cast::<Parameters>().read();
            let Parameters { private_data: data, private_data_len: length, .. } = connection;
            let data = if data.is_null() { &[] } else { slice::from_raw_parts(data, length.into()) };
            (*event, connection, data.to_vec())
        };
        call!(rdma_ack_cm_event(event => *mut RawEvent) -> c_int);
        let name = call!(rdma_event_str(raw.kind => c_int) -> *const c_char);
        // SAFETY: the name is a static string.
        let name = unsafe { c_text(name) }.replace("RDMA_CM_EVENT_", "");
        let request = (name == "CONNECT_REQUEST").then(|| Id { raw: raw.id, channel: self.clone() });
        Ok(Event { name, status: raw.status, private_data, connection, destination: raw.parameters, request })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        call!(rdma_destroy_event_channel(self.0 => *mut c_int) -> ());
    }
}

/// An `rdma_cm_id`, which owns its queue pair.
pub struct Id {
    raw: *mut RawId,
    pub channel: Rc<Channel>,
}

/// For objects that librdmacm destroys itself.
extern "C" fn borrowed<T>(_: *mut T) -> c_int {
    0
}

fn socket_address(storage: libc::sockaddr_storage) -> Option<SocketAddr> {
    // SAFETY: the wrapper is transparent, and the storage is zero or an address of its stated family.
    unsafe { SockAddr::new(mem::transmute::<libc::sockaddr_storage, SockAddrStorage>(storage), 128) }
        .as_socket()
}

impl Id {
    /// A new id on a channel of its own.
    pub fn new(port_space: u32) -> io::Result<Self> {
        let (channel, mut raw) = (Channel::new()?, null_mut());
        check(call!(rdma_create_id(
            channel.0 => *mut c_int, &mut raw => *mut *mut RawId, null() => *const c_void, port_space => u32
        ) -> c_int))?;
        Ok(Self { raw, channel })
    }

    fn get(&self) -> &RawId {
        // SAFETY: the id is live, and only this thread changes it.
        unsafe { &*self.raw }
    }

    pub fn next(&self) -> io::Result<Event> {
        self.channel.next()
    }

    /// The device it is bound to.
    pub fn context(&self) -> io::Result<Context> {
        if self.get().verbs.is_null() {
            return Err(io::Error::other("no device"));
        }
        // SAFETY: librdmacm keeps its contexts open.
        unsafe { Handle::adopt(self.get().verbs, borrowed, Vec::new) }
    }

    pub fn source(&self) -> SocketAddr {
        socket_address(self.get().source).expect("a source address")
    }

    pub fn destination(&self) -> SocketAddr {
        socket_address(self.get().destination).expect("a destination address")
    }

    pub fn sgid(&self) -> Ipv6Addr {
        gid(self.get().sgid)
    }

    pub fn dgid(&self) -> Ipv6Addr {
        gid(self.get().dgid)
    }

    pub fn set_option<T>(&self, name: c_int, value: T) -> io::Result<()> {
        let pointer = (&raw const value).cast();
        on_id!(self, rdma_set_option(0 => c_int, name => c_int, pointer => *const u8, size_of::<T>() => usize))
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        on_id!(self, rdma_bind_addr(SockAddr::from(address).as_ptr() => *const SockAddrStorage))
    }

    pub fn listen(&self) -> io::Result<()> {
        on_id!(self, rdma_listen(8 => c_int))
    }

    pub fn resolve_address(&self, to: SocketAddr, timeout_ms: c_int) -> io::Result<()> {
        on_id!(self, rdma_resolve_addr(
            null() => *const c_void, SockAddr::from(to).as_ptr() => *const SockAddrStorage, timeout_ms => c_int
        ))
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        on_id!(self, rdma_resolve_route(5000 => c_int))
    }

    pub fn connect(&self, parameters: Parameters) -> io::Result<()> {
        on_id!(self, rdma_connect(&parameters => *const Parameters))
    }

    pub fn accept(&self, parameters: Parameters) -> io::Result<()> {
        on_id!(self, rdma_accept(&parameters => *const Parameters))
    }

    pub fn reject(&self, data: &[u8]) -> io::Result<()> {
        on_id!(self, rdma_reject(data.as_ptr() => *const u8, data.len() as u8 => u8))
    }

    pub fn disconnect(&self) -> io::Result<()> {
        on_id!(self, rdma_disconnect())
    }

    pub fn notify_established(&self) -> io::Result<()> {
        on_id!(self, rdma_notify(IBV_EVENT_COMM_EST => ibv_event_type))
    }

    pub fn join(&self, group: SocketAddr) -> io::Result<()> {
        on_id!(self, rdma_join_multicast(
            SockAddr::from(group).as_ptr() => *const SockAddrStorage, null() => *const c_void
        ))
    }

    pub fn leave(&self, group: SocketAddr) -> io::Result<()> {
        on_id!(self, rdma_leave_multicast(SockAddr::from(group).as_ptr() => *const SockAddrStorage))
    }

    pub fn migrate(&mut self, channel: Rc<Channel>) -> io::Result<()> {
        on_id!(self, rdma_migrate_id(channel.0 => *mut c_int)).map(|()| self.channel = channel)
    }

    /// `rdma_create_qp_ex`.
    ///
    /// # Safety
    /// The result is not used once the id is gone, and `pd` and the CQs outlive the id.
    pub unsafe fn create_qp(&self, pd: &Pd, spec: &QpSpec) -> io::Result<Qp> {
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: spec.send_cq.raw(),
            recv_cq: spec.recv_cq.raw(),
            cap: spec.cap,
            qp_type: spec.kind,
            comp_mask: IBV_QP_INIT_ATTR_PD + u32::from(spec.send_ops != 0) * IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: pd.raw(),
            send_ops_flags: spec.send_ops.into(),
            ..Default::default()
        };
        on_id!(self, rdma_create_qp_ex(&mut attributes => *mut ibv_qp_init_attr_ex))?;
        // SAFETY: the id destroys the queue pair.
        Ok(Qp { handle: unsafe { Handle::adopt(self.get().qp, borrowed, Vec::new)? }, cap: attributes.cap })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if !self.get().qp.is_null() {
            call!(rdma_destroy_qp(self.raw => *mut RawId) -> ());
        }
        call!(rdma_destroy_id(self.raw => *mut RawId) -> c_int);
    }
}
