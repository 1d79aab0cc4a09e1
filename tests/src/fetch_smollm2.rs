//! Downloads the real model that some tests need, unless it is cached, and prints its folder.

use raddle::hub::{Hub, Location};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = match Location::of("HuggingFaceTB/SmolLM2-135M-Instruct") {
        Location::Hub(name) => Hub::from_env()?.fetch(&name, |_| ()).map_err(|error| error.to_string())?,
        Location::Path(folder) => folder,
    };
    println!("{}", folder.display());
    Ok(())
}
