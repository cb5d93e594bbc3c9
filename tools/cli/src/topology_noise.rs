//! Any text as a fabric's topology file gives a sound fabric, or an error with its line. `tests/fuzz` shares this file.

use std::cell::RefCell;
use std::collections::HashSet;

use ferroce_emulator::fabric::State;
use ferroce_emulator::fabric::network::TopologyEditor;
use ferroce_emulator::model::MODELS;
use zerocopy::FromZeros;

use crate::topology::Topology;

thread_local!(static FABRIC: RefCell<Box<State>> = RefCell::new(State::new_box_zeroed().unwrap()));

/// Whether the text describes a fabric.
pub fn check(text: &str) -> bool {
    FABRIC.with_borrow_mut(|fabric| {
        // The rest of the state is large, and no topology touches it.
        fabric.devices.zero();
        fabric.network.zero();
        let topology = Topology::parse("lab.toml".into(), text.into());
        if let Err(error) =
            topology.and_then(|topology| topology.build(&mut TopologyEditor::of(fabric), MODELS[0]))
        {
            let message = error.to_string();
            let line: usize = message.split(':').nth(1).and_then(|line| line.parse().ok()).expect(&message);
            assert!(line <= text.split('\n').count(), "{message}");
            return false;
        }
        let mut names = HashSet::new();
        for (_, device) in fabric.devices() {
            assert!(names.insert(device.name.as_str()), "two devices are named {}", device.name.as_str());
            let ports = &device.ports[..device.port_count.into()];
            assert!(!ports.is_empty() && ports.iter().all(|port| (1..=5).contains(&port.mtu)));
        }
        let mut names = HashSet::new();
        assert!(fabric.network.iter().all(|(_, netdev)| names.insert(netdev.name.as_str())));
        true
    })
}

#[test]
fn lines_in_any_order_give_a_fabric_or_a_located_error() {
    const LINES: &str = r#"[[device]]
        [[device]]
        [[device.port]]
        [[device.port]]
        [[bond]]
        model = "hip08"
        model = " CX3 "
        name = "mlx5_1"
        name = "bond0"
        name = "../é"
        netdev = "eth1"
        mac = "02:00:00:00:00:01"
        link_layer = "infiniband"
        grh_required = true
        addresses = ["127.0.0.2/8", "::1"]
        addresses = ["224.0.0.1"]
        mtu = 1500
        mtu = 4294967295
        first_gid = 9223372036854775807
        gid_holes = [0, 255]
        slaves = ["lo", "eth1"]
        slaves = ["mlx5_0:0", "bond0"]
        port = [{}, {}, {}]"#;
    let (lines, mut random) = (Vec::from_iter(LINES.lines()), fastrand::Rng::with_seed(1));
    let mut text = || {
        let (mut text, count) = ("[[device]]\n".to_owned(), random.usize(..6));
        (0..count).for_each(|_| text += &format!("{}\r\n", lines[random.usize(..lines.len())]));
        text
    };
    let accepted = (0..2000).filter(|_| check(&text())).count();
    assert!((200..1800).contains(&accepted), "{accepted}");
}
