//! Compares the two providers' outcomes of a case.

use serde::Serialize;

use super::cases::Outcome;

/// From the best to the worst.
#[derive(Serialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Unsupported,
    Passed,
    /// The stock provider fails, and ferroce does not.
    StockFails,
    /// ferroce's process ended in an earlier case.
    NotRun,
    BothFail,
    /// Both pass, and their completions differ.
    Differ,
    /// Only the stock provider has the operation.
    FerroceLacks,
    FerroceFails,
}

impl Verdict {
    /// Each API is judged by itself: a fault of the stock provider in one says nothing about ferroce in the other.
    pub fn for_each_api(stock: &[Outcome], ferroce: &[Outcome]) -> [Self; 2] {
        // If the stock provider does not pass through one API, its completions from the other are still the reference.
        let any_pass = stock.iter().find(|outcome| matches!(outcome, Outcome::Passed { .. }));
        [0, 1].map(|api| Self::of(&stock[api], &ferroce[api], any_pass))
    }

    fn of(stock: &Outcome, ferroce: &Outcome, other_reference: Option<&Outcome>) -> Self {
        use Outcome::{Failed, NotRun, Passed, Unsupported};
        let reference = if matches!(stock, Passed { .. }) { Some(stock) } else { other_reference };
        match (stock, ferroce) {
            (Failed { .. }, Failed { .. }) => Self::BothFail,
            (_, Failed { .. }) => Self::FerroceFails,
            (_, NotRun) => Self::NotRun,
            (Passed { .. }, Unsupported) => Self::FerroceLacks,
            (_, Passed { .. }) if reference.is_some_and(|reference| reference != ferroce) => Self::Differ,
            (Failed { .. }, _) => Self::StockFails,
            (_, Unsupported) => Self::Unsupported,
            (_, Passed { .. }) => Self::Passed,
        }
    }

    pub fn is_good(self) -> bool {
        self <= Self::StockFails
    }

    pub fn remark(self) -> &'static str {
        match self {
            Self::Passed | Self::Unsupported | Self::NotRun => "",
            Self::StockFails => "only the stock provider fails",
            Self::FerroceFails => "ferroce fails",
            Self::BothFail => "both fail, so suspect the device or its set-up",
            Self::Differ => "the completions differ",
            Self::FerroceLacks => "ferroce lacks it",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    /// One letter for each API. `o` and `O` both pass, with different completions.
    fn outcomes(letters: &str) -> Vec<Outcome> {
        let outcome = |letter: char| match letter {
            'F' => Outcome::Failed { fault: String::new() },
            '-' => Outcome::Unsupported,
            '?' => Outcome::NotRun,
            _ => Outcome::Passed { seen: [letter.into()].into() },
        };
        letters.chars().map(outcome).collect()
    }

    #[test]
    fn each_api_is_judged_by_itself() {
        for (stock, ferroce, expected) in [
            ("oF", "Fo", [FerroceFails, StockFails]),
            ("Fo", "oF", [StockFails, FerroceFails]),
            ("oF", "FF", [FerroceFails, BothFail]),
            ("F-", "oF", [StockFails, FerroceFails]),
            ("FF", "FF", [BothFail, BothFail]),
            ("oO", "oO", [Passed, Passed]),
            ("o-", "oO", [Passed, Differ]),
            ("oo", "o-", [Passed, FerroceLacks]),
            ("??", "F?", [FerroceFails, NotRun]),
            ("--", "-o", [Unsupported, Passed]),
        ] {
            let verdicts = Verdict::for_each_api(&outcomes(stock), &outcomes(ferroce));
            assert_eq!(verdicts, expected, "stock {stock}, ferroce {ferroce}");
        }
    }
}
