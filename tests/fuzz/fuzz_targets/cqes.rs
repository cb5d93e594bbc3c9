#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ferroce_rig::fuzz::run(ferroce_rig::fuzz::Target::Cqes, input));
