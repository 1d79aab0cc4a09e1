//! Offers each backend its matmuls, mixtures, attentions and norms joined with what surrounds them.

mod attention;
mod finder;
mod matmul;
mod norm;

use raddle_ir::{Extents, NodeId, Op, Rewriter, View};

use self::finder::Finder;
use super::place::Placed;
use crate::error::Error;
use crate::machine::Machine;

/// A node that could replace several.
struct Offer {
    op: Op,
    inputs: Vec<View>,
    /// The nodes that it replaces. It is named after the first.
    members: Vec<NodeId>,
    /// The member whose place it takes: there its inputs exist, and nothing has used its results yet.
    anchor: NodeId,
    /// The old results that lie side by side in the new one.
    results: Vec<View>,
    /// A norm that it computes for itself. That node goes once all its users do so.
    norm: Option<NodeId>,
}

/// Replaces groups of nodes on one device with fused ops, wherever the backend accepts.
pub fn fuse(placed: &Placed, machine: &Machine, capacity: Extents) -> Result<Placed, Error> {
    let (graph, mut finder) = (&placed.graph, Finder::new(placed));
    let mut anchored: Vec<Option<Offer>> = graph.nodes().map(|_| None).collect();
    let mut has_own_norm = vec![false; anchored.len()];
    for (id, node, device) in placed.nodes() {
        let offers = match node.op {
            Op::MatMul => finder.matmul_offers(id),
            Op::Experts(mixture) => finder.mixture_offers(id, mixture),
            Op::Attention { .. } => Vec::from_iter(finder.attention_offer(id)),
            Op::RmsNorm { eps } => Vec::from_iter(finder.norm_offer(id, eps)),
            _ => continue,
        };
        let is_accepted = |offer: &Offer| {
            let home = |tensor| placed.home(tensor, device);
            let kernel = graph.trial_kernel(offer.op.clone(), &offer.inputs, capacity, home);
            kernel.is_some_and(|kernel| machine.support(device, &kernel).is_some())
        };
        let Some(offer) = offers.into_iter().find(is_accepted) else { continue };
        offer.members.iter().for_each(|&member| finder.take(member));
        if let Some(norm) = offer.norm {
            offer
                .members
                .iter()
                .for_each(|member| has_own_norm[member.index()] |= finder.reads_only_first(*member, norm));
            if finder.users(norm).is_some_and(|users| users.iter().all(|user| has_own_norm[user.index()])) {
                finder.take(norm);
            }
        }
        let anchor = offer.anchor.index();
        anchored[anchor] = Some(offer);
    }

    let (mut rewriter, mut devices) = (Rewriter::new(graph), Vec::new());
    for (id, _, device) in placed.nodes() {
        match anchored[id.index()].take() {
            Some(offer) => apply(&mut rewriter, placed, offer)?,
            None if finder.is_taken(id) => continue,
            None => rewriter.keep(id)?,
        }
        devices.push(device);
    }
    let fused =
        Placed { graph: rewriter.finish()?, devices, homes: placed.homes.clone(), pinned: placed.pinned.clone() };
    // Results that now lie side by side reach their consumers as views, which those were not asked about.
    let is_runnable =
        fused.nodes().all(|(id, _, device)| machine.support(device, &fused.kernel(id, capacity)).is_some());
    Ok(if is_runnable { fused } else { placed.clone() })
}

fn apply(rewriter: &mut Rewriter<'_>, placed: &Placed, offer: Offer) -> Result<(), Error> {
    let (result, mut first_col) = (rewriter.push(&placed.graph[offer.members[0]], offer.op, &offer.inputs)?, 0);
    for old in offer.results {
        rewriter.replace(old.tensor, result.columns(first_col, old.cols));
        first_col += old.cols;
    }
    let old_version = offer.members.iter().find_map(|&member| placed.graph[member].version);
    let new_version = rewriter.graph().nodes().next_back().and_then(|(_, node)| node.version);
    if let Some((old, new)) = old_version.zip(new_version) {
        rewriter.replace(old, rewriter.graph().view(new));
    }
    Ok(())
}
