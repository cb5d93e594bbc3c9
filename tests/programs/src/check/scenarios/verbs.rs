//! Verbs without a connection manager, and the ways in which they fail.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::scenarios::network::*;
use crate::scenarios::words::{state, statuses, verdict};

/// Takes a new RC queue pair to RTR, with this address.
pub fn to_rtr(context: &Context, address: ibv_ah_attr) -> io::Result<()> {
    let qp = context.alloc_pd()?.create_qp(&QpSpec::new(IBV_QPT_RC, &context.create_cq(4, None)?))?;
    let path = Path { address, ..context.path_by_gid(1, 0)? };
    let [init, rtr, _] = path.transitions(IBV_QPT_RC, qp.number());
    qp.modify(&init.0, init.1)?;
    qp.modify(&rtr.0, rtr.1)
}

const EMPTY: u8 = 13;

/// Good addresses, and each kind of bad one.
fn addresses(context: &Context) -> io::Result<[(&'static str, ibv_ah_attr); 12]> {
    let (four, six) = (gid_index(context, IPV4)?, gid_index(context, IPV6)?);
    Ok([
        ("IPv4", vector(four, IPV4)),
        ("IPv6", vector(six, IPV6)),
        ("no GRH", ibv_ah_attr { is_global: 0, ..vector(four, IPV4) }),
        ("IPv6 to IPv4", vector(six, IPV4)),
        ("IPv4 to IPv6", vector(four, IPV6)),
        ("IPv4 to zero", vector(four, "::")),
        ("IPv6 to zero", vector(six, "::")),
        ("an empty source", vector(EMPTY, IPV4)),
        ("a silent peer", vector(four, SILENT)),
        ("no IPv4 route", vector(four, UNROUTED)),
        ("no IPv6 route", vector(six, "2001:db8:1::1")),
        ("no such port", ibv_ah_attr { port_num: 9, ..vector(four, IPV4) }),
    ])
}

pub fn address_handles() -> io::Result<()> {
    let context = Context::open_first()?;
    let pd = context.alloc_pd()?;
    for (label, address) in addresses(&context)? {
        // SAFETY: it is this thread's errno. Some providers refuse without setting it.
        unsafe { *libc::__errno_location() = 0 };
        note!(label, "{}", verdict(pd.create_ah(&address)));
    }
    Ok(())
}

pub fn address_vectors() -> io::Result<()> {
    let context = Context::open_first()?;
    note!("an empty GID reads as zero", "{}", context.query_gid(1, EMPTY)? == [0; 16]);
    for (label, address) in addresses(&context)? {
        note!(label, "{}", verdict(to_rtr(&context, address)));
    }

    let (pd, four) = (context.alloc_pd()?, gid_index(&context, IPV4)?);
    let qp = pd.create_qp(&QpSpec::new(IBV_QPT_RC, &context.create_cq(4, None)?))?;
    let [init, (rtr, mask), _] = context.path_by_gid(1, four)?.transitions(IBV_QPT_RC, qp.number());
    qp.modify(&init.0, init.1)?;
    let alternate = ibv_qp_attr { alt_ah_attr: rtr.ah_attr, alt_port_num: 1, ..rtr };
    note!("an alternate path", "{}", verdict(qp.modify(&alternate, mask | IBV_QP_ALT_PATH)));
    Ok(())
}

pub fn objects() -> io::Result<()> {
    let (context, verbs) = (Context::open_first()?, library()?);
    let (pd, cq, limits) = (context.alloc_pd()?, context.create_cq(4, None)?, context.query_device()?);
    note!("port 0", "{}", verdict(context.query_port(0)));
    note!("a CQ of no entries", "{}", verdict(context.create_cq(0, None)));
    note!("remote writes without local ones", "{}", verdict(pd.register_new(4096, IBV_ACCESS_REMOTE_WRITE)));
    // SAFETY: the kernel only tries to pin the page, which is never mapped.
    let unmapped = unsafe { (verbs.ibv_reg_mr)(pd.raw(), 4096 as _, 4096, 0) };
    let result = if unmapped.is_null() { Err(io::Error::last_os_error()) } else { Ok(()) };
    note!("registering unmapped memory", "{}", verdict(result));
    let mut spec = QpSpec::new(IBV_QPT_RC, &cq);
    let qp = pd.create_qp(&spec)?;
    spec.cap.max_recv_sge = 2 * limits.max_sge as u32 + 64;
    note!("too many SGEs", "{}", verdict(pd.create_qp(&spec)));
    // SAFETY: both are live, and stay so because the queue pair uses them.
    unsafe {
        note!("freeing a domain in use", "{}", verdict(check((verbs.ibv_dealloc_pd)(pd.raw()))));
        note!("destroying a CQ in use", "{}", verdict(check((verbs.ibv_destroy_cq)(cq.raw()))));
    }

    let [init, rtr, rts] = context.local_path(1)?.transitions(IBV_QPT_RC, qp.number());
    note!("RESET to RTR", "{}", verdict(qp.modify(&rtr.0, rtr.1)));
    note!("INIT without a port", "{}", verdict(qp.modify(&init.0, init.1 & !IBV_QP_PORT)));
    note!("INIT with a Q_Key", "{}", verdict(qp.modify(&init.0, init.1 | IBV_QP_QKEY)));
    note!("INIT on port 9", "{}", verdict(qp.modify(&ibv_qp_attr { port_num: 9, ..init.0 }, init.1)));
    note!("INIT", "{}, {}", verdict(qp.modify(&init.0, init.1)), state(&qp)?);
    note!("INIT to RTS", "{}", verdict(qp.modify(&rts.0, rts.1)));
    note!("RTR without a PSN", "{}", verdict(qp.modify(&rtr.0, rtr.1 & !IBV_QP_RQ_PSN)));
    note!("RTR", "{}, {}", verdict(qp.modify(&rtr.0, rtr.1)), state(&qp)?);
    note!("RTS", "{}, {}", verdict(qp.modify(&rts.0, rts.1)), state(&qp)?);
    note!("ERR", "{}, {}", verdict(qp.set_state(IBV_QPS_ERR)), state(&qp)?);
    note!("ERR to RTS", "{}", verdict(qp.modify(&rts.0, rts.1)));
    note!("RESET", "{}, {}", verdict(qp.set_state(IBV_QPS_RESET)), state(&qp)?);
    Ok(())
}

pub fn failed_requests() -> io::Result<()> {
    let context = Context::open_first()?;
    let pd = context.alloc_pd()?;
    let (memory, private) =
        (pd.register_new(4096, ALL_ACCESS)?, pd.register_new(4096, IBV_ACCESS_LOCAL_WRITE)?);
    let path = Path { rnr_retries: 1, retries: 1, timeout: 14, ..context.local_path(1)? };
    // A flushed request follows the one that fails. `prepare` gets the responder.
    let attempt = |label: &str, op: Op, piece: Sge, prepare: &dyn Fn(&Qp) -> io::Result<()>| {
        let (cq, peer_cq) = (context.create_cq(8, None)?, context.create_cq(8, None)?);
        let (qp, peer) =
            (pd.create_qp(&QpSpec::new(IBV_QPT_RC, &cq))?, pd.create_qp(&QpSpec::new(IBV_QPT_RC, &peer_cq))?);
        let patient = Path { timeout: 20, ..path };
        qp.connect(if label.contains("peer") { &path } else { &patient }, peer.number())?;
        peer.connect(&patient, qp.number())?;
        prepare(&peer)?;
        let (first, second) = ([piece], [memory.sge(0, 8)]);
        qp.post_send(link(&mut [
            SendWr::new(1, op, &first),
            SendWr::new(2, Op::Write(memory.remote(64)), &second),
        ]))?;
        note!(label, "{}; {}", statuses(cq.wait(2)?), state(&qp)?);
        Ok::<_, io::Error>(())
    };
    let (piece, nothing) = (memory.sge(0, 8), &|_: &Qp| Ok(()));
    let forged = Remote { rkey: memory.rkey() ^ 0x1_0000, ..memory.remote(64) };
    attempt("a good write", Op::Write(memory.remote(64)), piece, nothing)?;
    attempt("a wrong lkey", Op::Write(memory.remote(64)), piece.with_key(memory.lkey() ^ 0x1_0000), nothing)?;
    attempt("a wrong rkey", Op::Write(forged), piece, nothing)?;
    attempt("a write past the region", Op::Write(memory.remote(4090)), piece, nothing)?;
    attempt("a write without the right", Op::Write(private.remote(0)), piece, nothing)?;
    attempt("a read without the right", Op::Read(private.remote(0)), piece, nothing)?;
    attempt("no receive", Op::Send, piece, nothing)?;
    attempt("a receive too short", Op::Send, piece, &|peer| {
        Ok(peer.post_recv(&mut RecvWr::new(3, &[memory.sge(64, 4)]))?)
    })?;
    attempt("a peer in reset", Op::Send, piece, &|peer| peer.set_state(IBV_QPS_RESET))
}
