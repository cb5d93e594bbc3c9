//! libibverbs that a program loads with `dlopen`: several copies, under other names, or without any provider.

use std::path::Path;

use ferroce_tests::{Outcome, Provider, RdmaCore, Setup};

use crate::wheel::{UNKNOWN_INTERFACE, Wheel, import};

/// ferroce is still preloaded, so every registration and direct call passes through it.
const STAND_ASIDE: &[&str] = &["FERROCE_PROVIDER=stock"];

#[track_caller]
fn assert_lines(outcome: &Outcome, expected: &[impl AsRef<str>]) {
    let lines = outcome.assert_success().stdout.lines();
    assert!(lines.eq(expected.iter().map(AsRef::as_ref)), "{outcome}");
}

#[test]
fn each_copy_is_served_and_keeps_its_own_providers() {
    // Three layouts, and two copies with the same interface. The newest is first, so that its libnl is loaded.
    let oldest = RdmaCore::all().get(1).copied().unwrap_or(RdmaCore::System);
    let copies =
        [(RdmaCore::oracle(), "-0a"), (oldest, "-1b"), (RdmaCore::System, "-2c"), (RdmaCore::System, "")];
    let wheels = copies.map(|(release, suffix)| Wheel::new(release, suffix, None));
    let modules = wheels.each_ref().map(|wheel| &*wheel.module);
    for (model, stock, call) in
        [("cx5", "libmlx5", "mlx5dv_open_device"), ("cx3", "libmlx4", "mlx4dv_init_obj")]
    {
        let setup = Setup::emulated(model);
        let by_ferroce = copies.map(|_| format!("libferroce.so, {call} fails"));
        let by_stock = copies.map(|(_, suffix)| format!("{stock}{suffix}.so.1, {call} works"));
        for some in [0..1, 0..modules.len()] {
            assert_lines(&import(&setup, &[], &modules[some.clone()]), &by_ferroce[some.clone()]);
            assert_lines(&import(&setup, STAND_ASIDE, &modules[some.clone()]), &by_stock[some]);
        }
    }
}

#[test]
fn a_copy_with_an_unknown_layout_is_left_to_its_own_provider() {
    let known = Wheel::new(RdmaCore::System, "-known", None);
    let unknown = Wheel::new(RdmaCore::System, "-unknown", Some(UNKNOWN_INTERFACE));
    let outcome = import(&Setup::emulated("cx5"), &[], &[&known.module, &unknown.module]);
    assert_lines(
        outcome.assert_prints("standing aside for the stock providers"),
        &["libferroce.so, mlx5dv_open_device fails", "libmlx5-unknown.so.1, mlx5dv_open_device works"],
    );
}

#[test]
fn a_module_can_be_unloaded_and_loaded_again() {
    let wheel = Wheel::new(RdmaCore::System, "-0a", None);
    let (setup, twice) = (Setup::emulated("cx3"), [&wheel.module, Path::new("close"), &wheel.module]);
    assert_lines(&import(&setup, &[], &twice), &["libferroce.so, mlx4dv_init_obj fails"; 2]);
    assert_lines(&import(&setup, STAND_ASIDE, &twice), &["libmlx4-0a.so.1, mlx4dv_init_obj works"; 2]);
}

#[test]
fn no_stock_provider_is_needed() {
    let (usual, renamed) = (Wheel::without_providers(""), Wheel::without_providers("-0a"));
    let (setup, modules) = (Setup::emulated("cx5"), [&*usual.module, &renamed.module]);
    assert_lines(&import(&setup, &[], &modules), &["libferroce.so"; 2]);
    assert_lines(&import(&setup.provider(Provider::Stock), &[], &modules), &["no device"; 2]);
}
