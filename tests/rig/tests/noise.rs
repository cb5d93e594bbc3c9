//! Short, seeded runs of the fuzz targets.

use ferroce_rig::fuzz::{Fuzzer, Tally, Target};

/// Both outcomes must be common, or the noise does not get far enough to test anything.
fn run(target: Target, inputs: usize, most_steps: usize) {
    let (mut fuzzer, mut random, mut total) =
        (Fuzzer::default(), fastrand::Rng::with_seed(1), Tally::default());
    for _ in 0..inputs {
        let mut input = vec![0; 4 + 4 * random.usize(..=most_steps)];
        random.fill(&mut input);
        println!("{input:?}");
        let Tally { accepted, refused } = fuzzer.run(target, &input);
        total = Tally { accepted: total.accepted + accepted, refused: total.refused + refused };
    }
    assert!(total.accepted.min(total.refused) > inputs as u64 / 30, "{total:?}");
}

#[test]
fn in_cqes() {
    run(Target::Cqes, 1000, 64);
}

#[test]
fn in_the_kernels_answers() {
    run(Target::Answers, 500, 16);
}

#[test]
fn in_commands() {
    run(Target::Commands, 500, 8);
}

#[test]
fn in_wqes() {
    run(Target::Wqes, 2000, 3);
}
