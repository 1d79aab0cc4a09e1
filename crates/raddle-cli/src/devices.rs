//! `raddle devices`.

use std::io::{Write, stdout};

use anyhow::Result;
use indicatif::HumanBytes;
use raddle::backend::DeviceKind;
use raddle::devices::{Access, Description, Listing, PhysicalDevice, Pool, list};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// The format
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// A description for `raddle plan --machine`, with freshly measured speeds
    Toml,
}

pub fn main(args: &Args) -> Result<()> {
    let mut out = stdout().lock();
    match args.output {
        Format::Text => write_text(&mut out, &list()?)?,
        Format::Json => writeln!(out, "{:#}", to_json(&list()?))?,
        Format::Toml => write!(out, "{}", Description::of_this_machine()?)?,
    }
    Ok(())
}

/// The word for scripts, and the words for people.
fn kind_names(kind: DeviceKind) -> (&'static str, &'static str) {
    match kind {
        DeviceKind::Cpu => ("cpu", "processor"),
        DeviceKind::DiscreteGpu => ("discrete", "discrete GPU"),
        DeviceKind::IntegratedGpu => ("integrated", "integrated GPU"),
        DeviceKind::Software => ("software", "software rasterizer, used only when named"),
    }
}

fn write_text(out: &mut impl Write, listing: &Listing) -> std::io::Result<()> {
    for PhysicalDevice { product, kind, pools, access } in &listing.devices {
        writeln!(out, "{product}: {}", kind_names(*kind).1)?;
        for Pool { is_host, bytes, budget } in pools {
            let budget = budget.map_or(String::new(), |budget| format!(", {} available", HumanBytes(budget)));
            let whose = if *is_host { "the host's RAM" } else { "its own" };
            writeln!(out, "  {:9} {} of {whose}{budget}", "memory", HumanBytes(*bytes))?;
        }
        for Access { name, driver, features, obstacle } in access {
            let detail = obstacle.as_ref().map_or_else(|| features.join(", "), |why| format!("cannot be used: {why}"));
            writeln!(out, "  {name:9} {driver}{}{detail}", if detail.is_empty() { "" } else { "; " })?;
        }
    }
    listing.no_gpu.iter().try_for_each(|reason| writeln!(out, "No GPU can be used: {reason}"))
}

fn to_json(listing: &Listing) -> Value {
    let devices = listing.devices.iter().map(|device| {
        let pools = device.pools.iter().map(|it| json!({ "host": it.is_host, "bytes": it.bytes, "budget": it.budget }));
        let access = device.access.iter();
        let access = access.map(
            |it| json!({ "name": it.name, "driver": it.driver, "features": it.features, "obstacle": it.obstacle }),
        );
        json!({
            "product": device.product,
            "kind": kind_names(device.kind).0,
            "pools": Value::from_iter(pools),
            "access": Value::from_iter(access),
        })
    });
    json!({ "devices": Value::from_iter(devices), "no_gpu": listing.no_gpu })
}
