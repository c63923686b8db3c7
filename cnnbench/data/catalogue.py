"""The standard data sets: what they hold, how to recognise them and where they are published."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Standard:
    name: str
    title: str
    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    sizes: tuple[int, int]  # training and test images
    # Both sums are the same in any file format and any order of the images.
    train_pixel_sum: int
    labelled_sum: int | None  # of (label + 1) x pixel over both splits, where it is known
    mirrors: tuple[str, ...] = field(compare=False)
    md5_by_file: dict[str, str] = field(compare=False)


_CIFAR_MIRRORS = ("https://www.cs.toronto.edu/~kriz/", "https://dataset.bj.bcebos.com/cifar/")
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100_CLASSES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel
can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion
lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree
pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea
seal shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table
tank telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman
worm
"""
_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"

MNIST = Standard(
    name="mnist",
    title="MNIST",
    classes=tuple("0123456789"),
    shape=(1, 28, 28),
    sizes=(60_000, 10_000),
    train_pixel_sum=1_567_298_545,
    labelled_sum=9_947_270_209,
    mirrors=(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "http://yann.lecun.com/exdb/mnist/",
    ),
    md5_by_file={
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
)
FASHION_MNIST = Standard(
    name="fashion-mnist",
    title="Fashion-MNIST",
    classes=tuple(_FASHION_CLASSES.split(",")),
    shape=(1, 28, 28),
    sizes=(60_000, 10_000),
    train_pixel_sum=3_431_114_169,
    labelled_sum=21_757_087_004,
    mirrors=(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    ),
    md5_by_file={
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
)
CIFAR10 = Standard(
    name="cifar10",
    title="CIFAR-10",
    classes=tuple(_CIFAR10_CLASSES.split()),
    shape=(3, 32, 32),
    sizes=(50_000, 10_000),
    train_pixel_sum=18_540_682_003,
    labelled_sum=121_845_394_002,
    mirrors=_CIFAR_MIRRORS,
    md5_by_file={"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
)
CIFAR100 = Standard(
    name="cifar100",
    title="CIFAR-100",
    classes=tuple(_CIFAR100_CLASSES.split()),
    shape=(3, 32, 32),
    sizes=(50_000, 10_000),
    train_pixel_sum=18_729_378_732,
    labelled_sum=None,
    mirrors=_CIFAR_MIRRORS,
    md5_by_file={"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
)

DATASETS = {standard.name: standard for standard in (MNIST, FASHION_MNIST, CIFAR10, CIFAR100)}
