//! Joins a norm with the sums and products that follow it.

use raddle_ir::{BinaryOp, NodeId, Op};

use super::Offer;
use super::finder::Finder;

/// Enough for a residual and a factor.
const MOST_FOLLOWERS: usize = 2;

impl Finder<'_> {
    /// The offer for the norm at `node`, if its result goes only into a sum or a product.
    pub(super) fn norm_offer(&self, node: NodeId, eps: f32) -> Option<Offer> {
        let (mut inputs, mut members, mut then) = (self.graph[node].inputs.clone(), vec![node], Vec::new());
        let mut result = self.result(node)?;
        let follower = |value| {
            let using = |function| Some((function, self.only_binary_use(value, function, node)?));
            [BinaryOp::Add, BinaryOp::Mul].into_iter().find_map(using)
        };
        while then.len() < MOST_FOLLOWERS
            && let Some((function, (user, other))) = follower(result)
        {
            inputs.push(other);
            members.push(user);
            then.push(function);
            result = self.result(user)?;
        }
        let reads_state = inputs.iter().any(|input| self.graph.is_state(input.tensor));
        (!then.is_empty() && !reads_state).then_some(Offer {
            anchor: members[then.len()],
            op: Op::FusedNorm { eps, then },
            inputs,
            members,
            results: vec![result],
            norm: None,
        })
    }
}
