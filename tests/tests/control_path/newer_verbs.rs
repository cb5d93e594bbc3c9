//! The flags, mask bits and verbs that `verbs.h` has gained since release 44.

use crate::{MODELS, Program, assert_listed};

/// The name under which the manual lists a pair of lines that differ.
fn difference(model: &str, stock: &str, ours: &str) -> Option<&'static str> {
    let (call, stock) = stock.split_once(": ")?;
    let ours = ours.strip_prefix(call)?.strip_prefix(": ")?;
    match (model, call, stock, ours) {
        ("cx5", "reg_mr_ex 0xd", "errno 95", "done") => Some("reg-mr-ex"),
        ("cx5", ..) if stock.replace("93", "95") == ours => Some("missing-method"),
        ("cx5", ..) => None,
        (_, "alloc_parent_domain 0x4", "errno 95", "done") => Some("unprotected-memory"),
        (_, _, "errno 95", "errno 22")
            if call == "alloc_parent_domain 0x8" || call.starts_with("alloc_dmah") =>
        {
            Some("invalid-mask")
        }
        _ => None,
    }
}

#[test]
fn each_is_answered_as_stock_answers_it() {
    let Some(program) = Program::new("newer_verbs") else { return };
    for model in MODELS {
        for (stock, ours) in program.line_pairs(model, &[]).iter().filter(|(stock, ours)| stock != ours) {
            assert_listed(
                difference(model, stock, ours).unwrap_or_else(|| panic!("{model}: {stock}, but {ours}")),
            );
        }
    }
}

#[test]
fn a_newer_kernel_gets_the_same_methods_as_from_stock() {
    let Some(program) = Program::new("newer_verbs") else { return };
    let pairs = program.line_pairs("cx5", &["newer kernel"]);
    pairs.iter().for_each(|(stock, ours)| assert_eq!(stock, ours));
    for line in [
        "alloc_dmah 0x7: done",
        "reg_mr_ex 0x1d: done",
        "query_port_speed: 0, 4000",
        "dm_export_dmabuf_fd: 77, errno 0",
    ] {
        assert!(pairs.iter().any(|(_, ours)| ours == line), "no line says {line:?}: {pairs:#?}");
    }
}
