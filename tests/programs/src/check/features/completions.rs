//! Completion queues.

use std::io;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant, UNIX_EPOCH};

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Feature, present, row};

pub const ROWS: &[Feature] = &[
    row("`ibv_start_poll`, on a single-threaded CQ", single_threaded),
    row("`ibv_resize_cq`, with completions waiting", resize),
    row("CQ moderation", moderation).offered_if(|device| device.cq_mod_caps.max_cq_period > 0),
    row("Timestamps, with `ibv_query_rt_values_ex`", timestamps)
        .offered_if(|device| device.completion_timestamp_mask != 0),
    row("Timestamps as the time of day", wall_clock),
];

fn connect_on(fixture: &Fixture, cq: &Cq) -> io::Result<Connection> {
    fixture.connect_in(&fixture.pd, &QpSpec::new(IBV_QPT_RC, cq))
}

fn single_threaded(fixture: &Fixture) -> io::Result<()> {
    let (fields, flags) = (IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM, IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
    let spec = CqSpec { entries: 16, fields, flags, ..Default::default() };
    // SAFETY: only this thread uses the queues.
    let cq = unsafe { fixture.context.create_cq_ex_unchecked(&spec)? };
    let connection = connect_on(fixture, &cq)?;
    for length in [SHORT, LONG] {
        let (bytes, source) = connection.load(length);
        connection.post_message(
            0,
            Op::SendImmediate(77),
            &source,
            &[connection.target.sge(0, BUFFER_BYTES)],
        )?;
        let received =
            cq.wait_ex(2)?.into_iter().find(|completion| completion.wr_id == 0).expect("a receive");
        assert_eq!((received.byte_len as usize, immediate(&received)), (length, 77));
        assert!(connection.target.read(0, length) == bytes);
    }
    Ok(())
}

/// Grows and shrinks the receiver's CQ with its entries at many places of the ring. Short messages lie in them.
fn resize(fixture: &Fixture) -> io::Result<()> {
    const WAITING: u64 = 7;
    let receives = fixture.context.create_cq(WAITING as i32 + 1, None)?;
    let connection =
        fixture.connect_in(&fixture.pd, &QpSpec { recv_cq: receives.clone(), ..fixture.spec(IBV_QPT_RC) })?;
    for (round, entries) in (0..).zip([100, 8, 30, 8, 1000, 8, 8, 16]) {
        let (ids, bytes) = (round * 100..round * 100 + WAITING, fresh(WAITING as usize * SHORT));
        connection.source.write(0, &bytes);
        for (id, at) in ids.clone().zip((0..).step_by(SHORT)) {
            connection.post_message(
                id,
                Op::Send,
                &[connection.source.sge(at, SHORT)],
                &[connection.target.sge(at, SHORT)],
            )?;
        }
        // The responder acknowledges a message once it has taken it.
        connection.cq.wait(WAITING as usize)?;
        receives.resize(entries)?;
        assert!(receives.capacity() >= entries);
        let polled = receives.wait(WAITING as usize)?;
        assert!(polled.iter().map(|wc| (wc.wr_id, wc.status)).eq(ids.map(|id| (id, IBV_WC_SUCCESS))));
        assert_eq!(receives.poll(&mut [ibv_wc::default()]), Ok(0));
        assert_eq!(connection.target.read(0, bytes.len()), bytes);
    }
    Ok(())
}

/// Fewer completions than the count still give an event, after the period.
fn moderation(fixture: &Fixture) -> io::Result<()> {
    let channel = fixture.context.create_channel()?;
    let cq = fixture.context.create_cq(16, Some(&channel))?;
    let moderate = ibv_moderate_cq { cq_count: 8, cq_period: 50 };
    let mut change = ibv_modify_cq_attr { attr_mask: IBV_CQ_ATTR_MODERATE, moderate };
    // SAFETY: a live CQ.
    check(unsafe { present(fixture.context.extended().modify_cq)?(cq.raw(), &mut change) })?;
    let connection = connect_on(fixture, &cq)?;
    cq.arm(false)?;
    connection.exchange()?;
    assert_eq!(channel.event(PATIENCE)?, Some(cq.raw()));
    Ok(())
}

/// Checks that a write's completion is stamped within what `clock` says before and after it.
fn stamped(
    fixture: &Fixture,
    fields: u32,
    stamp: fn(&Poll) -> u64,
    clock: impl Fn() -> io::Result<RangeInclusive<u64>>,
) -> io::Result<()> {
    let cq = fixture.context.create_cq_ex(&CqSpec { entries: 16, fields, ..Default::default() })?;
    let connection = connect_on(fixture, &cq)?;
    for _ in 0..3 {
        let ((bytes, source), before, start) = (connection.load(LONG), clock()?, Instant::now());
        connection.requester.post_send(&mut SendWr::new(
            1,
            Op::Write(connection.target.remote(0)),
            &source,
        ))?;
        let time = loop {
            match cq.start_poll()? {
                Some(poll) => break stamp(&poll),
                None => assert!(start.elapsed() < PATIENCE, "no completion"),
            }
        };
        let span = *before.start()..=*clock()?.end();
        assert!(
            span.contains(&time) && connection.target.read(0, LONG) == bytes,
            "{time} is not in {span:?}"
        );
    }
    Ok(())
}

fn timestamps(fixture: &Fixture) -> io::Result<()> {
    let query = present(fixture.context.extended().query_rt_values)?;
    let clock = || {
        let mut values = ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: a live context, and a writable result.
        check(unsafe { query(fixture.context.raw(), &mut values) })?;
        let cycles =
            values.raw_clock.tv_nsec as u64 & fixture.context.query_device_ex()?.completion_timestamp_mask;
        Ok(cycles..=cycles)
    };
    stamped(fixture, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, |poll| poll.read_completion_ts(), clock)
}

fn wall_clock(fixture: &Fixture) -> io::Result<()> {
    /// How far the NIC's clock may differ from the system's.
    const SLACK: Duration = Duration::from_secs(1);
    let clock = || {
        let now = UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
        Ok((now - SLACK).as_nanos() as u64..=(now + SLACK).as_nanos() as u64)
    };
    let fields = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    stamped(fixture, fields, |poll| poll.read_completion_wallclock_ns(), clock)
}
