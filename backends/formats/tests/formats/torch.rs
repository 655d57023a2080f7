//! Reading state dicts that `torch.save` wrote.

use std::path::Path;

use formats::torch::StateDictFile;

use crate::{assert_mentions, golden};

#[test]
fn tensors_honour_their_strides_and_types() {
    let archive =
        StateDictFile::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files/views.pt"))
            .unwrap();
    let cases: [(&str, &[usize], &[i16]); 8] = [
        ("bfloat16", &[2], &[3, -256]),
        ("count", &[], &[7]),
        ("grid", &[3, 4], &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]),
        ("nothing", &[0, 3], &[]),
        ("parameter", &[1], &[1]),
        ("repeated", &[2, 2], &[8, 9, 8, 9]),
        (
            "transposed",
            &[4, 3],
            &[0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11],
        ),
        ("window", &[2, 2], &[5, 7, 9, 11]),
    ];
    assert!(archive.names().eq(cases.map(|case| case.0)));
    for (name, shape, values) in cases {
        let tensor = archive.tensor(name).unwrap();
        assert_eq!(tensor.shape, shape, "{name}");
        assert_eq!(
            tensor.values,
            values
                .iter()
                .map(|&value| f32::from(value))
                .collect::<Vec<_>>(),
            "{name}"
        );
    }
    assert_mentions(archive.tensor("absent"), "no tensor `absent`");
}

#[test]
fn a_trained_models_float32_and_bfloat16_files_are_equal() {
    let open =
        |file| StateDictFile::open(&golden("e2e/results/runs/mosi/cover_s42").join(file)).unwrap();
    let (float32, bfloat16) = (open("best.pt"), open("best_bf16_embed.pt"));
    assert_eq!(float32.shape("special.weight"), Some(&[13, 32][..]));
    assert!(float32.names().eq(bfloat16.names()));
    // The backbone is stored in bfloat16, so even its embedding table is equal.
    for name in float32.names() {
        assert!(
            float32.tensor(name).unwrap() == bfloat16.tensor(name).unwrap(),
            "{name}"
        );
    }
}
