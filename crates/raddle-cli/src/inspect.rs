//! `raddle inspect`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write, stdout};
use std::path::Path;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use raddle::Model;
use raddle::model::{Inventory, TensorInfo};
use raddle::text::{ChatTemplate, ControlTokens, TextData, Tokenizer};
use serde_json::{Value, json};

use crate::console::{print, printable};
use crate::options::ModelArg;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// List every setting and every tensor too
    #[arg(long)]
    all: bool,
    /// The format; JSON always has everything
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn main(args: &Args) -> Result<()> {
    let (path, mut out) = (args.model.locate()?, stdout().lock());
    let (inventory, obstacles) = (Inventory::read(&path)?, obstacles(&path));
    match args.output {
        Format::Json => print(&format!("{:#}\n", to_json(&inventory, &obstacles)))?,
        Format::Text => {
            write_summary(&mut out, &inventory, &obstacles)?;
            if args.all {
                write_all(&mut out, &inventory)?;
            }
        }
    }
    Ok(())
}

/// Each part of a model, and why it cannot be used, if so.
type Obstacles = [(&'static str, Option<String>); 3];

fn obstacles(path: &Path) -> Obstacles {
    let text = TextData::read(path).map_err(|error| error.kind.to_string());
    let of_text = |attempt: fn(&TextData) -> raddle::text::Result<()>| match &text {
        Ok(data) => attempt(data).err().map(|error| error.to_string()),
        Err(cause) => Some(cause.clone()),
    };
    [
        ("weights", Model::open(path).err().map(|error| error.kind.to_string())),
        ("tokenizer", of_text(try_tokenizer)),
        ("chat", of_text(|data| ChatTemplate::new(data).map(drop))),
    ]
}

/// A pattern that cannot be run shows only on a text.
fn try_tokenizer(data: &TextData) -> raddle::text::Result<()> {
    let tokenizer = Tokenizer::new(data)?;
    tokenizer.prepare()?;
    tokenizer.encode("a b", ControlTokens::AsText).map(drop)
}

#[derive(Clone, Copy, Default)]
struct Total {
    tensors: u64,
    elements: u64,
    bytes: u64,
}

impl Total {
    fn add(&mut self, tensor: &TensorInfo) {
        self.tensors += 1;
        self.elements += tensor.elements();
        self.bytes += tensor.bytes;
    }
}

/// The total of each type, the largest first, and that of all.
fn totals(tensors: &[TensorInfo]) -> (Vec<(&str, Total)>, Total) {
    let (mut by_type, mut all) = (BTreeMap::<&str, Total>::new(), Total::default());
    for tensor in tensors {
        by_type.entry(&tensor.type_name).or_default().add(tensor);
        all.add(tensor);
    }
    let mut by_type = Vec::from_iter(by_type);
    by_type.sort_by_key(|(_, total)| Reverse(total.bytes));
    (by_type, all)
}

fn write_summary(out: &mut impl Write, inventory: &Inventory, obstacles: &Obstacles) -> io::Result<()> {
    let Inventory { format, architecture, layers, width, context, tensors, .. } = inventory;
    let sizes = [("layers", layers), ("width", width), ("context", context)];
    let facts = [("format", Some(format.to_string())), ("architecture", architecture.clone())];
    let facts = facts.into_iter().chain(sizes.map(|(name, size)| (name, size.map(|size| size.to_string()))));
    let verdict = |why: &Option<_>| why.as_ref().map_or("usable".to_owned(), |why| format!("cannot be used: {why}"));
    let facts = facts.filter_map(|(name, fact)| Some((name, fact?)));
    for (name, fact) in facts.chain(obstacles.iter().map(|(part, why)| (*part, verdict(why)))) {
        writeln!(out, "{name:13} {}", printable(&fact))?;
    }
    writeln!(out, "\n{:8} {:>7} {:>17} {:>11} {:>6}", "type", "tensors", "elements", "size", "bits")?;
    let (by_type, all) = totals(tensors);
    for (name, Total { tensors, elements, bytes }) in by_type.into_iter().chain([("all", all)]) {
        let bits = bytes as f64 * 8.0 / elements.max(1) as f64;
        let (elements, size) = (HumanCount(elements).to_string(), HumanBytes(bytes).to_string());
        writeln!(out, "{name:8} {tensors:7} {elements:>17} {size:>11} {bits:6.2}")?;
    }
    Ok(())
}

fn write_all(out: &mut impl Write, inventory: &Inventory) -> io::Result<()> {
    writeln!(out)?;
    for (key, value) in &inventory.settings {
        let value = printable(&value.to_string());
        let shown = format!("{value:.70}");
        writeln!(out, "{:48} {shown}{}", printable(key), if shown == value { "" } else { "..." })?;
    }
    writeln!(out)?;
    for TensorInfo { name, type_name, shape, bytes, .. } in &inventory.tensors {
        writeln!(out, "{:48} {type_name:8} {:>11}  {shape:?}", printable(name), HumanBytes(*bytes).to_string())?;
    }
    Ok(())
}

fn to_json(inventory: &Inventory, obstacles: &Obstacles) -> Value {
    let total = |it: Total| json!({ "tensors": it.tensors, "elements": it.elements, "bytes": it.bytes });
    let tensor =
        |it: &TensorInfo| json!({ "name": it.name, "type": it.type_name, "shape": it.shape, "bytes": it.bytes });
    let (by_type, all) = totals(&inventory.tensors);
    json!({
        "format": inventory.format,
        "architecture": inventory.architecture,
        "layers": inventory.layers,
        "width": inventory.width,
        "context": inventory.context,
        "obstacles": Value::from_iter(obstacles.clone()),
        "total": total(all),
        "types": Value::from_iter(by_type.into_iter().map(|(name, it)| (name, total(it)))),
        "settings": inventory.settings,
        "tensors": Value::from_iter(inventory.tensors.iter().map(tensor)),
    })
}
