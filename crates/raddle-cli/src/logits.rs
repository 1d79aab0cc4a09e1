//! `raddle logits`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use raddle::Model;

use crate::console::cannot_write;
use crate::options::{EngineArgs, ModelArg, TraceArg, check_fit, with_least_context};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Comma-separated token ids; repeat the flag for more than one argument can hold
    #[arg(long, value_name = "IDS", value_delimiter = ',', required = true)]
    tokens: Vec<u32>,
    /// The .npy file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    trace: TraceArg,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn main(args: &Args) -> Result<()> {
    let model = Model::open(args.model.locate()?)?;
    let mut options = with_least_context(&model, args.engine.options(&model, args.tokens.len(), 0));
    options.workload.is_scored = true;
    check_fit(&model, &options, args.tokens.len())?;
    let mut engine = args.trace.load(&args.engine.open()?, &model, options)?;
    let (sequence, header) = (engine.new_sequence(), npy_header(args.tokens.len(), engine.vocab()));

    // The file is made only once there are logits, so that a refusal leaves an older one as it is.
    let mut file = None;
    let mut append = |logits: &[f32]| {
        let file = match &mut file {
            Some(file) => file,
            None => {
                let file = file.insert(File::create(&args.output)?);
                file.write_all(&header).map(|()| file)?
            }
        };
        file.write_all(bytemuck::cast_slice(logits))
    };
    engine.score(sequence, &args.tokens, |logits| {
        append(logits).map_err(|error| anyhow::Error::from(cannot_write(&args.output, error)))
    })?;
    args.trace.write(&engine.take_trace()?)
}

/// The start of a version 1.0 NumPy file of little-endian `f32`, padded so that the data is aligned to 64.
fn npy_header(rows: usize, cols: usize) -> Vec<u8> {
    const LENGTH: u16 = 118;
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {cols}), }}");
    let padded = format!("{fields:width$}\n", width = usize::from(LENGTH) - 1);
    [b"\x93NUMPY\x01\x00".as_slice(), &LENGTH.to_le_bytes(), padded.as_bytes()].concat()
}
