//! ferroce creates every queue that the stock provider creates, and grants the same sizes.

use std::collections::BTreeSet;

use ferroce_verbs::abi::{IBV_QPT_RC, IBV_QPT_XRC_SEND};
use libc::{EINVAL, EOPNOTSUPP};

use crate::{MODELS, Program, assert_listed};

/// The granted sizes, or the errno.
type Answer = Result<Vec<u32>, i32>;

fn numbers(text: &str) -> Vec<u32> {
    text.split(' ').filter_map(|word| word.parse::<i64>().ok()).map(|number| number as u32).collect()
}

fn answer(text: &str) -> Answer {
    if text.starts_with("errno") { Err(numbers(text)[0] as i32) } else { Ok(numbers(text)) }
}

/// Why ferroce may answer otherwise for a QP that the stock provider refuses.
fn when_stock_refuses(model: &str, asked: &[u32], ours: &Answer) -> Option<&'static str> {
    let &[kind, has_srq, has_wr_api, sends, receives, _, receive_sges, _] = asked else { return None };
    let has_unused_sizes = (has_srq == 1 || kind == IBV_QPT_XRC_SEND) && (receives, receive_sges) != (0, 0);
    match (model, ours) {
        ("cx3", _) if has_wr_api == 1 => Some("wr-api"),
        ("hip08", Err(EOPNOTSUPP)) if kind != IBV_QPT_RC => Some("only-rc"),
        ("hip08" | "hip09", Ok(_)) if sends == 0 => Some("no-sends"),
        (_, Ok(_)) if has_unused_sizes => Some("unused-receive-sizes"),
        _ => None,
    }
}

/// Why ferroce may grant a QP other sizes. Only those of its send WQEs can differ.
fn when_both_create(model: &str, asked: &[u32], stock: &[u32], ours: &[u32]) -> Option<&'static str> {
    let (&[.., asked_sges, _, asked_inline], &[.., stock_sges, _, stock_inline], &[.., sges, _, inline]) =
        (asked, stock, ours)
    else {
        return None;
    };
    let (sges_less_a_segment, inline_less_a_segment) =
        (stock_sges.saturating_sub(1), stock_inline.saturating_sub(16));
    match model {
        _ if [0, 1, 3].iter().any(|&size| stock[size] != ours[size]) => None,
        "cx5" if sges == stock_sges && (stock_inline as i32, inline) == (-4, 0) => Some("no-room-for-inline"),
        "cx3"
            if stock_sges >= 60
                && (sges, inline)
                    == (sges_less_a_segment.max(asked_sges), inline_less_a_segment.max(asked_inline)) =>
        {
            Some("last-segment")
        }
        "hip08" | "hip09" if sges > stock_sges && inline == stock_inline => Some("more-send-sges"),
        _ => None,
    }
}

/// The name under which the manual lists a pair of lines that differ.
fn difference(model: &str, stock: &str, ours: &str) -> Option<&'static str> {
    let (question, stock) = stock.split_once(": ")?;
    let (stock, ours) = (answer(stock), answer(ours.strip_prefix(question)?.strip_prefix(": ")?));
    let asked = numbers(question);
    match (question.split(' ').next()?, &stock, &ours) {
        ("qp", Err(_), _) => when_stock_refuses(model, &asked, &ours),
        ("qp", Ok(stock), Ok(ours)) => when_both_create(model, &asked, stock, ours),
        ("cq", Ok(stock), Ok(ours)) if asked[2] == 0 && stock[1] == EOPNOTSUPP as u32 => {
            (ours[..] == [stock[0], EINVAL as u32, stock[2]]).then_some("resize-to-zero")
        }
        _ => None,
    }
}

#[test]
fn every_other_answer_than_stocks_is_listed() {
    let Some(program) = Program::new("queue_sizes") else { return };
    let mut seen = BTreeSet::new();
    for model in MODELS {
        let pairs = program.line_pairs(model, &[]);
        assert_eq!(pairs.len(), 1320);
        for (stock, ours) in pairs.iter().filter(|(stock, ours)| stock != ours) {
            seen.insert(
                difference(model, stock, ours).unwrap_or_else(|| panic!("{model}: {stock}, but {ours}")),
            );
        }
    }
    assert_eq!(seen.len(), 8, "a listed difference is none: {seen:?}");
    seen.into_iter().for_each(assert_listed);
}
