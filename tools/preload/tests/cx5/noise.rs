//! Seeded noise in commands and WQEs gives errors, never a crash or a write outside registered memory.

use ferroce_kernel_abi::uverbs::*;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use zerocopy::IntoBytes;

use super::commands::Raw;
use super::strictness::{on_return, poke, record_of};
use super::*;

fn seeded() -> TestRng {
    TestRng::deterministic_rng(RngAlgorithm::ChaCha)
}

/// Mostly values that pass some check, so that the later checks are reached.
fn plausible(random: &mut TestRng, pointer: u64) -> u64 {
    let mut word =
        || u64::from([0, 0, 0, 0, 1, 1, 2, 3, 4, 64, u32::MAX, 1 << 31][random.random_range(0..12)]);
    let small = word() | word() << 32;
    [small, small, small, small, pointer, pointer, u64::MAX][random.random_range(0..7)]
}

#[test]
fn noise_in_commands() {
    let (bench, mut random) = (Bench::new(), seeded());
    let pointer = bench.memory.at(0, 0) as u64;
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..20 {
        let raw = Raw::with_context();
        for _ in 0..1000 {
            let mut words: Vec<_> =
                (0..random.random_range(1..16)).map(|_| plausible(&mut random, pointer)).collect();
            if random.random() {
                words[0] = pointer;
            }
            let command = random.random_range(1..=IB_USER_VERBS_CMD_OPEN_QP);
            // These two would make descriptors, or take any of ours.
            if command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL || command == IB_USER_VERBS_CMD_OPEN_XRCD {
                continue;
            }
            let attribute = |(id, &data): (u16, &u64)| ib_uverbs_attr {
                attr_id: id,
                len: [0, 4, 8, 48][data as usize % 4],
                data,
                ..Default::default()
            };
            let attributes: Vec<_> = (0..).zip(&words).map(attribute).collect();
            let outcomes = [
                raw.write(command, words.as_bytes(), 256),
                raw.method(
                    random.random_range(0..UVERBS_OBJECT_ASYNC_EVENT),
                    random.random_range(0..7),
                    RDMA_DRIVER_MLX5,
                    &attributes,
                ),
            ];
            outcomes
                .iter()
                .for_each(|outcome| *(if outcome.is_ok() { &mut accepted } else { &mut refused }) += 1);
        }
    }
    hold(&SPY.faults).clear();
    assert!(accepted > 200 && refused > 200, "{accepted} accepted, {refused} refused");
    let (qp, _peer) = bench.pair(IBV_QPT_RC);
    assert_eq!(bench.status(&qp, Op::Write(bench.memory.remote(0)), &[]), IBV_WC_SUCCESS);
}

#[test]
fn noise_in_wqes() {
    let (mut bench, mut random) = (Bench::new(), seeded());
    bench.path.rnr_retries = 0;
    let buffer = Buffer::new(3 * 4096).unwrap();
    let middle = buffer.at(4096, 4096);
    // SAFETY: the buffer outlives the region, which is deregistered below.
    let region = unsafe { (library().unwrap().ibv_reg_mr)(bench.pd.raw(), middle.cast(), 4096, ALL_ACCESS) };
    // SAFETY: it has just been registered.
    let (key, address) = (unsafe { (*region).lkey }, middle as u64 + 4032);
    // SAFETY: the range is within the region.
    let pieces = [unsafe { Sge::from_raw(ibv_sge { addr: address, length: 8, lkey: key }) }];
    buffer.write(4096, &[0xff; 4096]);
    let (target, mut statuses) = (Remote { address, rkey: key }, std::collections::BTreeSet::new());
    for round in 0..1000 {
        let (qp, peer) = bench.pair(IBV_QPT_RC);
        peer.post_recv(&mut RecvWr::new(1, &pieces)).unwrap();
        let (send, receive) = (record_of(&qp).send.ring.address, record_of(&peer).receive.ring.address);
        let place = if round % 8 == 0 {
            receive + random.random_range(0..32)
        } else {
            send + random.random_range(0..64)
        };
        let byte: u8 = random.random_range(0..=255) >> random.random_range(0..4);
        on_return(move || poke(place, &[byte]));
        let op = [Op::Send, Op::Write(target), Op::Read(target), Op::FetchAdd(target, 1)][round % 4];
        let mut list = [SendWr::new(2, op, &pieces), SendWr::new(3, Op::Write(target), &[])];
        qp.post_send(link(&mut list)).unwrap();
        let mut completions = [ibv_wc::default(); 2];
        let count = bench.send_cq.poll(&mut completions).unwrap();
        assert!(count > 0, "round {round}");
        statuses.insert(completions[0].status);
    }
    hold(&SPY.faults).clear();
    assert!(statuses.len() >= 5, "{statuses:?}");
    assert_eq!([buffer.read(0, 4096), buffer.read(8192, 4096)], [[0; 4096]; 2]);
    // SAFETY: nothing uses it any more.
    assert_eq!(unsafe { (library().unwrap().ibv_dereg_mr)(region) }, 0);
}
