//! The ops on a KV pool. A page holds each position's keys and then its values.

use half::f16;
use raddle_ir::{Attending, AttentionOutput, DType, Heads, NO_KEYS, PAGE_TOKENS, Paged, Paging};

use super::{dot, from_rows, locate, log_sum_exp, rms_norm, rope, round};
use crate::value::Value;

pub(super) fn apply(roles: &Paged, inputs: &mut [Value]) -> Option<Value> {
    let (paging, pages) = (&roles.paging, inputs[roles.pages].clone());
    let places = Vec::from_iter(inputs[roles.pages + 1].indices().into_iter().zip(inputs[roles.pages + 2].indices()));
    if let Some(stored) = roles.stored {
        let ([keys, values], pool) = (stored.map(|heads| prepare(heads, paging, inputs)), &mut inputs[roles.pool]);
        for (token, &(sequence, position)) in places.iter().enumerate() {
            if let Some(start) = slot(paging, pool, &pages, sequence, position) {
                let new = encode(paging, &[keys.row(token), values.row(token)].concat());
                pool.bytes[start..][..new.len()].copy_from_slice(&new);
            }
        }
    }
    let Attending { queries, scale, output } = roles.attending?;
    let (queries, pool) = (prepare(queries, paging, inputs), &inputs[roles.pool]);
    Some(from_rows(places.iter().enumerate().map(|(token, &(sequence, position))| {
        let attended = paging.window_start(position)..=position.min(pages.cols as u32 * PAGE_TOKENS);
        let cached = attended.filter_map(|position| slot(paging, pool, &pages, sequence, position)).map(|start| {
            let mut numbers = vec![0.0; 2 * paging.token_cols() as usize];
            pool.dtype.decode(&pool.bytes[start..][..pool.row_bytes() / PAGE_TOKENS as usize], &mut numbers);
            numbers
        });
        attend(paging, scale, output, &queries.row(token), &cached.collect::<Vec<_>>())
    })))
}

fn prepare(heads: Heads, paging: &Paging, inputs: &[Value]) -> Value {
    let x = &inputs[heads.x];
    let x = heads.norm.map_or_else(|| x.clone(), |(weight, eps)| rms_norm(x, &inputs[weight], eps));
    heads.rope.map(|(table, pairing)| rope(pairing, paging.head_dim, &x, &inputs[table])).unwrap_or(x)
}

fn encode(paging: &Paging, numbers: &[f32]) -> Vec<u8> {
    let numbers = Vec::from_iter(numbers.iter().map(|x| x.clamp(-paging.limit(), paging.limit())));
    if paging.dtype == DType::F16 {
        return numbers.into_iter().flat_map(|x| f16::from_f32(x).to_le_bytes()).collect();
    }
    let blocks = numbers.chunks(paging.dtype.block_len()).flat_map(|block| {
        let step = block.iter().map(|x| x.abs()).fold(0.0, f32::max) / 127.0;
        let codes = block.iter().map(move |x| ((x / step).round_ties_even() as i8).cast_unsigned());
        f16::from_f32(step).to_le_bytes().into_iter().chain(codes)
    });
    blocks.collect()
}

/// Where a position's keys, followed by its values, start in the pool's bytes.
fn slot(paging: &Paging, pool: &Value, pages: &Value, sequence: u32, position: u32) -> Option<usize> {
    let column = Some((position / PAGE_TOKENS) as usize).filter(|&column| column < pages.cols)?;
    let entry = pages.bytes.as_chunks().0[locate(sequence, 0, pages)? * pages.cols + column];
    let page = locate(u32::from_le_bytes(entry), paging.first_page, pool)?;
    Some(page * pool.row_bytes() + (position % PAGE_TOKENS) as usize * (pool.row_bytes() / PAGE_TOKENS as usize))
}

/// One token's attention over `cached`: for each position, its keys followed by its values.
fn attend(paging: &Paging, scale: f32, output: AttentionOutput, query: &[f32], cached: &[Vec<f32>]) -> Vec<f32> {
    let (head_dim, token_cols) = (paging.head_dim as usize, paging.token_cols() as usize);
    let (mut heads, mut log_sums) = (Vec::new(), Vec::new());
    for (head, q) in query.chunks(head_dim).enumerate() {
        let key_col = head / (query.len() / token_cols) * head_dim;
        let scores: Vec<f64> = cached.iter().map(|kv| dot(q, &kv[key_col..][..head_dim]) * f64::from(scale)).collect();
        let log_sum = log_sum_exp(&scores);
        let weights: Vec<f64> = scores.iter().map(|score| (score - log_sum).exp()).collect();
        let mix = |col: usize| weights.iter().zip(cached).map(|(weight, kv)| weight * f64::from(kv[col])).sum();
        heads.extend((0..head_dim).map(|col| round(mix(token_cols + key_col + col))));
        log_sums.push(if cached.is_empty() { NO_KEYS } else { round(log_sum) });
    }
    if output == AttentionOutput::Partial {
        heads.append(&mut log_sums);
    }
    heads
}

pub(super) fn merge(head_dim: usize, a: &[f32], b: &[f32]) -> Vec<f32> {
    let heads = a.len() / (head_dim + 1);
    let mut merged = vec![0.0; a.len()];
    for head in 0..heads {
        let sum_col = heads * head_dim + head;
        let max = f64::from(a[sum_col].max(b[sum_col]));
        let [weight_a, weight_b] = [a, b].map(|part| (f64::from(part[sum_col]) - max).exp());
        for col in head * head_dim..(head + 1) * head_dim {
            merged[col] = round((weight_a * f64::from(a[col]) + weight_b * f64::from(b[col])) / (weight_a + weight_b));
        }
        merged[sum_col] = round(max + (weight_a + weight_b).ln());
    }
    merged
}
