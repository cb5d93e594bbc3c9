//! The probes that the providers are meant to treat differently. The manual's list is the only one.

use crate::model::Model;
use ferroce_emulator::fabric::Linux;

const PAGE: &str = include_str!("../../../docs/differences.md");

/// The labels that a table row gives for this model. Such a row starts `| `label`, `label` | model, model |`.
/// A model may have its kernel, as in `cx5 on 5.10`.
pub fn listed(model: &Model) -> impl Iterator<Item = &'static str> {
    let rows = PAGE.lines().filter_map(|line| {
        let mut cells = line.strip_prefix('|')?.split('|');
        let (labels, models) = (cells.next()?, cells.next()?);
        let is_meant = |entry: &str| match entry.trim().split_once(" on ") {
            Some((name, kernel)) => name == model.name && Linux::named(kernel) == model.linux,
            None => [model.name, "all"].contains(&entry.trim()),
        };
        models.split(',').any(is_meant).then_some(labels)
    });
    rows.flat_map(|labels| labels.split('`').skip(1).step_by(2))
}

pub fn is_listed(model: &Model, label: &str) -> bool {
    listed(model).any(|listed| listed == label)
}
