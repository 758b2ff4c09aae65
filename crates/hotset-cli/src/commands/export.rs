use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use hotset::{Budget, DType, Shrink};
use serde_json::json;

use crate::{
    input::Text,
    load::ModelArgs,
    output::{note, progress_bar, show, size},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Choose each block's values from real activations, on FILE and on text that the model writes; --dtype is then q4_0 by default
    #[arg(long, value_name = "FILE")]
    calibrate: Option<Option<PathBuf>>,
    /// Calibrate, with the types that lose the least within a file of SIZE [default: this machine's cache]
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["dtype", "head_dtype"])]
    fit: Option<Option<ByteSize>>,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let (options, mut result) =
        (args.model.options(), json!({"path": args.output.to_string_lossy()}));
    if args.calibrate.is_none() && args.fit.is_none() {
        options.export(args.model.name.location(), &args.output)?;
    } else {
        let how = Shrink {
            text: args.calibrate.flatten().map(|path| Text::file(&path)?.whole()).transpose()?,
            fit: args
                .fit
                .map(|size| size.map_or(Budget::Cache, |size| Budget::Bytes(size.0 as usize))),
        };
        let bar = progress_bar();
        let loss = options.dtype(args.model.dtype.or(Some(DType::Q4_0))).shrink(
            args.model.name.location(),
            &args.output,
            &how,
            |stage, done, total| {
                if bar.message() != stage {
                    bar.reset();
                    bar.set_message(stage.to_owned());
                }
                bar.set_length(total as u64);
                bar.set_position(done as u64);
            },
        );
        bar.finish_and_clear();
        let (kl, top1, delta) =
            loss.map(|loss| (loss.kl(), loss.top1(), loss.perplexity_delta()))?;
        note!(
            "against the original, on other text that it wrote: mean KL {kl:.4}, top-1 {:.1}%, perplexity {:+.1}%",
            100.0 * top1,
            100.0 * delta
        );
        (result["kl"], result["top1"], result["perplexity_delta"]) =
            (kl.into(), top1.into(), delta.into());
    }
    let bytes = args.output.metadata()?.len();
    note!("wrote {} ({})", args.output.display(), size(bytes));
    if json {
        result["bytes"] = bytes.into();
        show!("{result}")?;
    }
    Ok(())
}
