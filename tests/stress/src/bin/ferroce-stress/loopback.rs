//! A QP that talks to itself.

use std::io;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// Opens the first device, which ferroce must drive.
pub fn open() -> io::Result<Context> {
    Context::open_first()
        .inspect(|context| assert!(context.is_ferroce(), "ferroce does not drive the device"))
}

/// A CQ for both polling APIs.
pub fn create_cq(context: &Context, entries: u32) -> io::Result<CqEx> {
    context.create_cq_ex(&CqSpec { entries, fields: IBV_WC_EX_WITH_IMM, ..Default::default() })
}

/// Polls through either API.
pub fn poll<'a>(cq: &CqEx, by_session: bool, room: &'a mut [ibv_wc]) -> &'a [ibv_wc] {
    let count = if by_session { cq.poll_ex(room) } else { cq.poll(room) }.expect("the poll");
    &room[..count]
}

pub struct Loopback {
    pub cq: CqEx,
    pub qp: Qp,
    pub memory: Mr,
    number: u64,
}

impl Loopback {
    pub fn new(context: &Context) -> io::Result<Self> {
        let (pd, cq) = (context.alloc_pd()?, create_cq(context, 16)?);
        let qp = pd.create_qp(&QpSpec::new(IBV_QPT_RC, &cq))?;
        qp.connect(&Path { timeout: 8, ..context.local_path(1)? }, qp.number())?;
        Ok(Self { cq, qp, memory: pd.register_new(4096, ALL_ACCESS)?, number: 0 })
    }

    /// Sends a message and checks it. `go_on` is asked while it has not come.
    pub fn exchange_while(&mut self, go_on: impl Fn() -> bool) -> bool {
        self.number += 2;
        let (id, message) = (self.number, self.number.to_ne_bytes().repeat(1 + self.number as usize % 16));
        self.memory.write(0, &message);
        self.qp.post_recv(&mut RecvWr::new(id, &[self.memory.sge(2048, 2048)])).unwrap();
        self.qp.post_send(&mut SendWr::new(id + 1, Op::Send, &[self.memory.sge(0, message.len())])).unwrap();
        let (mut awaited, mut failed) = (vec![id, id + 1], false);
        while !awaited.is_empty() && go_on() {
            for wc in poll(&self.cq, id % 4 == 0, &mut [ibv_wc::default(); 4]) {
                awaited.remove(awaited.iter().position(|&id| id == wc.wr_id).expect("one completion each"));
                failed |= wc.status != IBV_WC_SUCCESS;
            }
        }
        let arrived = awaited.is_empty() && !failed;
        assert!(!arrived || self.memory.read(2048, message.len()) == message);
        arrived
    }

    /// The same where nothing may go wrong.
    pub fn exchange(&mut self, times: usize) {
        (0..times).for_each(|_| assert!(self.exchange_while(|| true), "a request failed"));
    }
}
