//! Joins an attention with the write before it, and with the norms and rotations of its heads.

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
    /// The offer for the attention at `node`, if it is the first to read what a write has stored.
    pub(super) fn attention_offer(&self, node: NodeId) -> Option<Offer> {
        let Op::Attention { paging, scale, output: AttentionOutput::Whole } = self.graph[node].op else { return None };
        let [queries, written, places @ ..] = &self.graph[node].inputs[..] else { return None };
        let write = self.source(*written, node).filter(|&write| self.graph[write].op == Op::KvWrite(paging))?;
        let [pool, keys, values, write_places @ ..] = &self.graph[write].inputs[..] else { return None };
        (write_places == places && self.consumers(written.tensor)[0] == node).then_some(())?;

        let (mut heads, mut members, mut optional) = ([*queries, *keys, *values], vec![node, write], Vec::new());
        let ropes = self.rope(heads[0], paging.head_dim, node).zip(self.rope(heads[1], paging.head_dim, node));
        let rope = ropes.filter(|(first, second)| first.angles == second.angles).map(|(first, second)| {
            (heads[0], heads[1]) = (first.input, second.input);
            members.extend([first.node, second.node]);
            optional.push(first.angles.0);
            first.angles.1
        });
        let norms = heads.each_mut().map(|x| {
            let norm = self.norm(*x, paging.head_dim, node).filter(|norm| self.has_one_user(norm.node))?;
            *x = norm.input;
            members.push(norm.node);
            optional.push(norm.weight);
            Some(norm.eps)
        });
        let reads_state = heads.iter().chain(&optional).any(|input| self.graph.is_state(input.tensor));
        (!reads_state).then_some(Offer {
            op: Op::FusedAttention(AttentionFusion { paging, scale, norms, rope }),
            inputs: [&[heads[0], *pool], places, &heads[1..], &optional].concat(),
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
