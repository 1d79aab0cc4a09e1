//! Joins an attention with any write before it, and with the norms and rotations of its heads.

use raddle_ir::{AttentionFusion, AttentionOutput, NodeId, Op, Pairing, View};

use super::Offer;
use super::finder::Finder;

/// An [`Op::Rope`].
struct Rope {
    node: NodeId,
    input: View,
    angles: (View, Pairing),
}

impl Finder<'_> {
    /// The offer for the attention at `node`. It takes a write in if it is the first to read what that has stored.
    pub(super) fn attention_offer(&self, node: NodeId) -> Option<Offer> {
        let Op::Attention { paging, scale, output: AttentionOutput::Whole } = self.graph[node].op else { return None };
        let &[queries, written, ref places @ ..] = &self.graph[node].inputs[..] else { return None };
        let write = self.source(written, node).filter(|&write| {
            let is_alike = self.graph[write].op == Op::KvWrite(paging) && self.graph[write].inputs[3..] == *places;
            is_alike && self.consumers(written.tensor)[0] == node
        });
        let (pool, stored) =
            write.map_or((written, &[][..]), |it| (self.graph[it].inputs[0], &self.graph[it].inputs[1..3]));

        let (mut heads, mut optional) = ([&[queries], stored].concat(), Vec::new());
        let mut members = Vec::from_iter([node].into_iter().chain(write));
        let ropes: Option<Vec<Rope>> = heads.iter().take(2).map(|&x| self.rope(x, paging.head_dim, node)).collect();
        let rope = ropes.filter(|ropes| ropes.iter().all(|rope| rope.angles == ropes[0].angles)).map(|ropes| {
            heads.iter_mut().zip(&ropes).for_each(|(x, rope)| *x = rope.input);
            members.extend(ropes.iter().map(|rope| rope.node));
            optional.push(ropes[0].angles.0);
            ropes[0].angles.1
        });
        let norms = std::array::from_fn(|index| {
            let x = heads.get_mut(index)?;
            let norm = self.norm(*x, paging.head_dim, node).filter(|norm| self.has_one_user(norm.node))?;
            *x = norm.input;
            members.push(norm.node);
            optional.push(norm.weight);
            Some(norm.eps)
        });
        let reads_state = heads.iter().chain(&optional).any(|input| self.graph.is_state(input.tensor));
        (members.len() > 1 && !reads_state).then_some(Offer {
            op: Op::FusedAttention(AttentionFusion { paging, scale, norms, rope, writes: write.is_some() }),
            inputs: [&[heads[0], pool], places, &heads[1..], &optional].concat(),
            members,
            anchor: node,
            results: vec![self.result(node)?],
            norm: None,
        })
    }

    /// The rotation of heads of `cols` that gives `value` to nothing else.
    fn rope(&self, value: View, cols: u32, beside: NodeId) -> Option<Rope> {
        let node = self.source(value, beside).filter(|&node| self.has_one_user(node))?;
        let (&Op::Rope { pairing, head_dim }, &[input, table]) = (&self.graph[node].op, &self.graph[node].inputs[..])
        else {
            return None;
        };
        (head_dim == cols).then_some(Rope { node, input, angles: (table, pairing) })
    }

    fn has_one_user(&self, node: NodeId) -> bool {
        self.users(node).is_some_and(|users| users.len() == 1)
    }
}
