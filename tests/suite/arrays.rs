//! Array files, whole and damaged, and `ndarray`.

use std::io::Write;

use coracle::{
    DType, Device, Result, Tensor,
    formats::{Npz, read_idx, read_npy, write_npy},
};
use coracle_native::{Wait, download_file};
use coracle_tests::{
    array::Array,
    harness::{Outcome, Suite, assert_refused},
    server::{response, serve},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], npy_in_any_order_and_width);
    suite.add(&[], npy_that_cannot_be_a_tensor_is_refused_by_name);
    suite.add(&[], npy_round_trips_and_no_cut_goes_unseen);
    suite.add(&[], npz_keeps_a_bad_array_to_itself);
    suite.add(&[], idx_plain_gzipped_and_downloaded);
    suite.add(&[], ndarray_views_convert);
}

fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x02\x00", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn load(bytes: Vec<u8>) -> Result<Array> {
    Array::read(&read_npy(&bytes, &Device::cpu()).wait()?)
}

fn npy_in_any_order_and_width() -> Outcome {
    let columns: Vec<u8> = [1i64, -4, 2, 5, 3, 6].iter().flat_map(|it| it.to_be_bytes()).collect();
    assert_eq!(
        load(npy("'>i8'", "True", "(2L, 3L)", &columns))?,
        Array { shape: vec![2, 3], values: vec![1., 2., 3., -4., 5., 6.] }
    );
    assert_eq!(
        load(npy("'<f8'", "False", "()", &2.5f64.to_le_bytes()))?,
        Array { shape: vec![], values: vec![2.5] }
    );
    assert_eq!(load(npy("'>f2'", "False", "(1,)", &[0x3e, 0]))?.values, [1.5]);
    assert_eq!(load(npy("'|i1'", "False", "(2,)", &[0xff, 7]))?.values, [-1.0, 7.0]);
    assert_eq!(load(npy("'<u2'", "False", "(0, 3)", &[]))?.shape, [0, 3]);
    Ok(())
}

fn npy_that_cannot_be_a_tensor_is_refused_by_name() -> Outcome {
    for (descr, data, words) in [
        ("'<c16'", [0; 8], "complex"),
        ("'<U2'", [0; 8], "text"),
        ("'|O'", [0; 8], "pickled"),
        ("'<M8[ns]'", [0; 8], "dates"),
        ("[('x', '<f8')]", [0; 8], "structured"),
        ("'<u8'", (1u64 << 63).to_le_bytes(), "9223372036854775808"),
        ("'<f4'", [0; 8], "more data follows"),
    ] {
        assert_refused(load(npy(descr, "False", "(1,)", &data)), &[words]);
    }
    assert_refused(load(npy("'<f4'", "False", "(99999999999, 99999999999)", &[])), &["truncated"]);
    Ok(())
}

fn npy_round_trips_and_no_cut_goes_unseen() -> Outcome {
    let want = Array::from_fn(&[2, 3], |at| f64::from(at[0] < at[1]));
    for dtype in crate::elementwise::DTYPES {
        let bytes = write_npy(&want.strided(dtype, &Device::cpu())?).wait()?;
        let back = read_npy(&bytes, &Device::cpu()).wait()?;
        assert_eq!(back.dtype(), if dtype == DType::BF16 { DType::F32 } else { dtype });
        want.assert_is(&back, 0.0, dtype);
        assert!((0..bytes.len()).all(|length| load(bytes[..length].to_vec()).is_err()));
    }
    Ok(())
}

fn npz_keeps_a_bad_array_to_itself() -> Outcome {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, descr, method) in [
        ("a", "'|u1'", zip::CompressionMethod::Deflated),
        ("b", "'|S1'", zip::CompressionMethod::Stored),
    ] {
        archive.start_file(
            format!("{name}.npy"),
            zip::write::SimpleFileOptions::default().compression_method(method),
        )?;
        archive.write_all(&npy(descr, "False", "(2,)", &[7, 9]))?;
    }
    let bytes = archive.finish()?.into_inner();
    let arrays = Npz::read(&bytes, &Device::cpu()).wait()?;
    assert_eq!(arrays.get("a")?.to_vec::<u8>().wait()?, [7, 9]);
    assert_refused(arrays.get("b"), &["array b", "text"]);
    assert_refused(arrays.get("c"), &["no array c", "\"a\""]);
    assert_refused(
        Npz::read(&bytes[..bytes.len() - 30].to_vec(), &Device::cpu()).wait(),
        &["truncated"],
    );
    Ok(())
}

fn idx_plain_gzipped_and_downloaded() -> Outcome {
    let plain = vec![0, 0, 0x0b, 2, 0, 0, 0, 1, 0, 0, 0, 2, 0xff, 0xfe, 1, 0];
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&plain)?;
    let (zipped, want) =
        (encoder.finish()?, Array { shape: vec![1, 2], values: vec![-2.0, 256.0] });
    for bytes in [&plain, &zipped] {
        want.assert_is(&read_idx(bytes, &Device::cpu()).wait()?, 0.0, bytes);
        assert!(
            (0..bytes.len())
                .all(|length| read_idx(&bytes[..length].to_vec(), &Device::cpu()).wait().is_err())
        );
    }

    let address = serve(move |request| {
        let mut answer = response(if request.path == "/missing" { 404 } else { 200 }, &[], &zipped);
        answer.truncate(answer.len() - usize::from(request.path == "/broken"));
        answer
    })?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("labels.gz");
    assert_refused(download_file(&format!("{address}/missing"), &path), &["404"]);
    assert_refused(download_file(&format!("{address}/broken"), &path), &["cannot download"]);
    assert!(!path.exists());
    download_file(&format!("{address}/whole"), &path)?;
    want.assert_is(&coracle_native::load_idx(&path, &Device::cpu())?, 0.0, "downloaded");
    Ok(())
}

fn ndarray_views_convert() -> Outcome {
    let array = ndarray::array![[1, 2, 3], [4, 5, 6]];
    let tensor = Tensor::from_ndarray(&array.t(), &Device::cpu())?;
    assert_eq!(tensor.transpose(0, 1)?.to_ndarray::<i32>().wait()?, array.into_dyn());
    Ok(())
}
