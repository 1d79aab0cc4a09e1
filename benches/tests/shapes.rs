//! Every named shape is a model that Raddle opens.

use raddle_bench::{Fill, Shape};
use raddle_model::{CacheSize, Model};

#[test]
fn every_named_shape_gives_a_graph() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (name, shape) in Shape::NAMED {
        shape.write(file.path(), Fill::Nothing).unwrap();
        let model = Model::open(file.path()).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(model.graph(CacheSize::new(1024, 1, 512)).unwrap().graph.stages().len(), shape.layers as usize + 2);
    }
}
