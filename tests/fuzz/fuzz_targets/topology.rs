#![no_main]

#[allow(dead_code)]
#[path = "../../../tools/cli/src/topology.rs"]
mod topology;
#[path = "../../../tools/cli/src/topology_noise.rs"]
mod topology_noise;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    topology_noise::check(&String::from_utf8_lossy(input));
});
