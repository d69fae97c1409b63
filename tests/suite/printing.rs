//! Printed values against PyTorch's text.

use coracle::{DType, Device, Tensor};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, gpu, open},
    harness::{Need, Outcome, Suite},
    science::records,
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, as_pytorch_prints);
    suite.add(&[Need::Gpu], only_the_edges_are_read);
}

fn as_pytorch_prints(device: &Device) -> Outcome {
    for record in records("text") {
        let shape: Vec<usize> = serde_json::from_value(record["sizes"].clone())?;
        let scale: f64 = record["scale"].as_str().unwrap().parse()?;
        let array = Array::named("x", &shape).map(|it| it * scale);
        let tensor = match record["dtype"].as_str().unwrap() {
            "c64" => array.on(device)?.view_as_complex(),
            "bool" => array.map(f64::trunc).on(device)?.ne(0),
            name => {
                let dtypes = [DType::F32, DType::F64, DType::BF16, DType::I64, DType::I32];
                array.tensor(dtypes.into_iter().find(|it| it.name() == name).unwrap(), device)
            }
        };
        assert_eq!(tensor?.to_text().wait()?, record["text"].as_str().unwrap());
    }
    Ok(())
}

fn only_the_edges_are_read() -> Outcome {
    let device = open(gpu());
    let text = Tensor::arange(1 << 20, &device)?.reshape([1024, 1024])?.to_text().wait()?;
    assert!(
        text.contains("1048575]]") && device.stats().downloaded < 1024,
        "{text} {:?}",
        device.stats()
    );
    Ok(())
}
