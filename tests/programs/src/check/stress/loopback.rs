//! A QP that talks to itself.

use std::io;

use ferroce_tests::fixture::{Fixture, Options};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// Opens the first device, which ferroce must drive.
pub fn open() -> io::Result<Context> {
    Context::open_first()
        .inspect(|context| assert!(context.is_ferroce(), "ferroce does not drive the device"))
}

/// Polls through either API.
pub fn poll<'a>(cq: &CqEx, by_session: bool, room: &'a mut [ibv_wc]) -> &'a [ibv_wc] {
    let count = if by_session { cq.poll_ex(room) } else { cq.poll(room) }.expect("the poll");
    &room[..count]
}

pub struct Loopback {
    pub fixture: Fixture,
    pub qp: Qp,
    number: u64,
}

impl Loopback {
    pub fn new(context: &Context) -> io::Result<Self> {
        let mut fixture = Fixture::on(context, Options { cq_entries: 16, ..Default::default() })?;
        fixture.path.timeout = 8;
        Ok(Self { qp: fixture.loopback(), fixture, number: 0 })
    }

    /// Sends a message and checks it. `go_on` is asked while it has not come.
    pub fn exchange_while(&mut self, go_on: impl Fn() -> bool) -> bool {
        self.number += 2;
        let (id, message) = (self.number, self.number.to_ne_bytes().repeat(1 + self.number as usize % 16));
        self.fixture.memory.write(0, &message);
        self.qp.post_recv(&mut RecvWr::new(id, &[self.fixture.memory.sge(2048, 2048)])).unwrap();
        self.qp
            .post_send(&mut SendWr::new(id + 1, Op::Send, &[self.fixture.memory.sge(0, message.len())]))
            .unwrap();
        let (mut awaited, mut failed) = (vec![id, id + 1], false);
        while !awaited.is_empty() && go_on() {
            for wc in poll(&self.fixture.send_cq, id % 4 == 0, &mut [ibv_wc::default(); 4]) {
                awaited.remove(awaited.iter().position(|&id| id == wc.wr_id).expect("one completion each"));
                failed |= wc.status != IBV_WC_SUCCESS;
            }
        }
        let arrived = awaited.is_empty() && !failed;
        assert!(!arrived || self.fixture.memory.read(2048, message.len()) == message);
        arrived
    }

    /// Sends messages that must all arrive.
    pub fn exchange(&mut self, times: usize) {
        (0..times).for_each(|_| assert!(self.exchange_while(|| true), "a request failed"));
    }
}
