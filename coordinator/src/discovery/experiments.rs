//! Splits a project's agents between two rankings, and says which was followed more.

use toolbus_infra::crypto::vault::sha256;
use toolbus_schemas::api::{self, Experiment};

use super::sql::experiments::ExperimentArm;

/// A difference of this many standard errors comes by chance one time in twenty.
const SIGNIFICANT_Z_SCORE: f64 = 1.96;
const MIN_OFFERS: i64 = 20;

/// Assigns an agent to an arm. The choice is the same on every coordinator for as long as the
/// experiment lasts.
pub(super) fn arm_of<'a>(arms: &'a [ExperimentArm; 2], agent_did: &str) -> &'a ExperimentArm {
    &arms[usize::from(
        sha256(&[arms[0].experiment.as_bytes(), agent_did.as_bytes()].concat())[0] & 1,
    )]
}

pub(crate) fn report(arms: &[ExperimentArm; 2]) -> Experiment {
    Experiment {
        started_at: arms[0].started_at,
        leader: leader(arms.each_ref().map(|arm| (arm.followed, arm.offered)))
            .map(|at| arms[at].ranking),
        arms: arms
            .iter()
            .map(|arm| api::Arm {
                ranking: arm.ranking,
                offered: arm.offered,
                followed: arm.followed,
            })
            .collect(),
    }
}

/// Returns the index of the significantly better arm, by a z-test of two proportions.
fn leader(arms: [(i64, i64); 2]) -> Option<usize> {
    let [(a, of_a), (b, of_b)] = arms.map(|(followed, offered)| (followed as f64, offered as f64));
    let pooled = (a + b) / (of_a + of_b);
    let z = (a / of_a - b / of_b) / (pooled * (1.0 - pooled) * (1.0 / of_a + 1.0 / of_b)).sqrt();
    (arms.iter().all(|(_, offered)| *offered >= MIN_OFFERS) && z.abs() >= SIGNIFICANT_Z_SCORE)
        .then_some(usize::from(z < 0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_needs_enough_offers_and_a_clear_difference() {
        for (arms, expected) in [
            ([(0, 0), (0, 0)], None),
            ([(19, 19), (0, 19)], None),
            ([(50, 50), (50, 50)], None),
            ([(55, 100), (45, 100)], None),
            ([(60, 100), (40, 100)], Some(0)),
            ([(2, 20), (30, 40)], Some(1)),
        ] {
            assert_eq!(leader(arms), expected, "{arms:?}");
        }
    }
}
