module {
  func.func @main(%arg0: !torch.vtensor<[4],f32> loc("x0")) -> !torch.vtensor<[4],f32> attributes {torch.onnx_meta.ir_version = 10 : si64, torch.onnx_meta.opset_version = 18 : si64, torch.onnx_meta.producer_name = "", torch.onnx_meta.producer_version = ""} {
    %none = torch.constant.none loc("onnx_importer.none")
    %0 = torch.operator "onnx.Relu"(%arg0) : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>  loc("n0")
    return %0 : !torch.vtensor<[4],f32> loc(unknown)
  } loc("graph:main")
} loc(unknown)